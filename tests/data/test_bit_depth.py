"""Samples of 8 to 16 bits in 16-bit files. Pillow cannot write 16-bit color, so this module has its own encoders."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from aggnn.data.image_io import copy_image, load_image
from aggnn.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def scale_to_depth(pixels, bit_depth):
    return np.rint(pixels * ((2**bit_depth - 1) / 255)).astype(np.uint16)


def encode_png(samples):
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    )


def encode_ppm(samples):
    height, width, channel_count = samples.shape
    return f"P{5 if channel_count == 1 else 6} {width} {height} 65535\n".encode() + samples.astype(">u2").tobytes()


def encode_tiff(samples, byte_order="<", deflate=False, planar=False):
    height, width, channel_count = samples.shape
    strips = [x.astype(f"{byte_order}u2").tobytes() for x in (samples.transpose(2, 0, 1) if planar else [samples])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    lengths = [len(strip) for strip in strips]
    tags = {256: [width], 257: [height], 258: [16] * channel_count, 259: [8 if deflate else 1]}
    tags |= {262: [1 if channel_count == 1 else 2], 273: np.cumsum([8, *lengths[:-1]]).tolist(), 277: [channel_count]}
    tags |= {279: lengths, 284: [1 + planar]}
    data, entries = b"".join(strips), b""
    for tag, values in tags.items():
        value = struct.pack(f"{byte_order}{len(values)}H", *values)
        if len(value) > 4:
            data, value = data + value, struct.pack(f"{byte_order}I", 8 + len(data))
        entries += struct.pack(f"{byte_order}HHI4s", tag, 3, len(values), value)
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4)


def decode_pixels(source):
    return np.asarray(load_image(source, upright=True)[0])


@pytest.mark.parametrize(
    ("encode", "options"),
    [
        (encode_png, {}),
        (encode_ppm, {}),
        (encode_tiff, {}),
        (encode_tiff, {"byte_order": ">"}),
        (encode_tiff, {"deflate": True}),
        (encode_tiff, {"deflate": True, "byte_order": ">"}),
    ],
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_every_bit_depth_gives_the_8_bit_image(encode, options, channel_count, tmp_path):
    pixels, path = PIXELS[..., :channel_count], tmp_path / "image"
    for bit_depth in 8, 10, 12, 14, 16:
        path.write_bytes(encode(scale_to_depth(pixels, bit_depth), **options))
        assert (decode_pixels(path) == pixels).all(), bit_depth
        with Image.open(path) as image:
            for _ in range(2):  # the first call must not reduce the caller's image to its high bytes
                assert (decode_pixels(copy_image(image)) == pixels).all(), bit_depth


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("opaque", [1023, 65535])
def test_alpha_has_its_own_bit_depth(channel_count, opaque, tmp_path):
    expected, alpha = PIXELS[..., :channel_count].copy(), np.full((6, 8), opaque)
    alpha[0] = 0
    (path := tmp_path / "a.png").write_bytes(encode_png(np.dstack([scale_to_depth(expected, 10), alpha])))
    expected[0] = 255
    assert (decode_pixels(path) == expected).all()


@pytest.mark.parametrize("channel_count", [1, 3])
def test_a_dark_image_that_was_scaled_to_16_bits_stays_dark(channel_count, tmp_path):
    expected = PIXELS[..., :channel_count] // 20
    (path := tmp_path / "a.png").write_bytes(encode_png(scale_to_depth(expected, 16)))
    assert (decode_pixels(path) == expected).all()


def test_8_bit_samples_in_a_32_bit_file(tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(np.int32)).save(path := tmp_path / "a.tif")
    assert (decode_pixels(path) == PIXELS[..., :1]).all()


def test_a_planar_tiff_is_read_or_rejected_but_never_black(tmp_path):
    for options in {"planar": True}, {"planar": True, "deflate": True}:
        (path := tmp_path / "a.tif").write_bytes(encode_tiff(scale_to_depth(PIXELS, 16), **options))
        assert (decode_pixels(path) == PIXELS).all()
    path.write_bytes(encode_tiff(scale_to_depth(PIXELS, 12), planar=True))
    assert (decode_pixels(path) == PIXELS).all()
    path.write_bytes(encode_tiff(scale_to_depth(PIXELS, 12), planar=True, deflate=True))
    with pytest.raises(InputError, match=r"a\.tif: .* compressed planar"):
        decode_pixels(path)
