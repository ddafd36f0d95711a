"""Conversion of 16-bit, 32-bit and floating-point samples to 8 bits.

Cameras store 10-, 12- and 14-bit samples in the low bits of a 16-bit file, and do not declare it. The bit depth is
therefore inferred from the largest sample.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

_WHITE_LEVELS = tuple(2**bit_depth - 1 for bit_depth in (8, 10, 12, 14, 16))
# Pillow has no 16-bit color mode. Its raw modes keep each sample's high byte, so the opposite byte order keeps the low.
_OPPOSITE_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale `image` to 8 bits per sample, or return it as it is. A 16-bit color file must not be loaded yet.

    Raises:
        ValueError: a sample is out of range, or the low bytes cannot be decoded.
    """
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        samples, limit = np.asarray(image), 1 if image.mode == "F" else _WHITE_LEVELS[-1]
        if not (samples.min() >= 0 and samples.max() <= limit):
            raise ValueError(f"its gray values must be in [0, {limit}]")
        return Image.fromarray(_scale_samples(samples, 1 if image.mode == "F" else _infer_white_level(samples)))
    if image.mode in ("RGB", "RGBA") and isinstance(image, ImageFile.ImageFile) and _has_16_bit_tiles(image):
        return _decode_16_bit_color(image)
    return image


def _infer_white_level(samples: NDArray[Any]) -> int:
    """Return the maximum value of the smallest bit depth that can represent `samples`."""
    max_sample = samples.max()
    white_level = next(level for level in _WHITE_LEVELS if max_sample <= level)
    # Multiples of 257 are 8-bit samples that were scaled to 16 bits, however dark the image is.
    return white_level if white_level == _WHITE_LEVELS[-1] or (samples % 257).any() else _WHITE_LEVELS[-1]


def _scale_samples(samples: NDArray[Any], white_level: int) -> NDArray[np.uint8]:
    return np.rint(samples * np.float32(255 / white_level)).astype(np.uint8)


def _has_16_bit_tiles(image: ImageFile.ImageFile) -> bool:
    return bool(image.tile and image.fp) and _get_raw_mode(image.tile[0]).partition(";")[2] in _OPPOSITE_BYTE_ORDER


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    """Return Pillow's raw mode of `tile`, such as "RGB;16B"."""
    if tile.codec_name == "ppm" and tile.args == ("RGB", _WHITE_LEVELS[-1]):
        return "RGB;16B"
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _decode_bytes(image: ImageFile.ImageFile, low: bool) -> Image.Image:
    """Decode the `low` or the high byte of each sample, and leave `image` unloaded."""
    assert image.fp is not None and image.format is not None
    duplicate = Image.open(image.fp, formats=[image.format])
    duplicate.seek(image.tell())
    gray_with_alpha = low and _get_raw_mode(image.tile[0]) == "LA;16B"  # it has no little-endian raw mode
    for index, tile in enumerate(duplicate.tile):
        bands, _, byte_order = _get_raw_mode(tile).partition(";")
        raw_mode = "RGBA" if gray_with_alpha else f"{bands};{_OPPOSITE_BYTE_ORDER[byte_order] if low else byte_order}"
        if tile.codec_name == "ppm":
            duplicate.tile[index] = tile._replace(codec_name="raw", args=raw_mode)
        else:
            arguments = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            duplicate.tile[index] = tile._replace(args=arguments)
    duplicate.load()
    return Image.fromarray(np.asarray(duplicate)[..., [1, 1, 1, 3]]) if gray_with_alpha else duplicate


def _decode_16_bit_color(image: ImageFile.ImageFile) -> Image.Image:
    """Decode the unloaded 16-bit RGB or RGBA `image` to 8 bits, reading the low bytes only below 16-bit depth."""
    high_image = _decode_bytes(image, low=False)
    high_bytes = np.asarray(high_image)
    if (max_high_byte := high_bytes[..., :3].max()) > _WHITE_LEVELS[-2] >> 8:
        return high_image
    if image.tile[0].codec_name == "libtiff" and image.getexif().get(ExifTags.Base.PlanarConfiguration) == 2:
        if max_high_byte > _WHITE_LEVELS[-3] >> 8:  # Pillow ignores the raw mode's byte order in such a file
            return high_image
        raise ValueError("samples of 12 bits or fewer in a compressed planar 16-bit TIFF are not supported")
    samples = high_bytes.astype(np.uint16) << 8 | np.asarray(_decode_bytes(image, low=True))
    white_level = _infer_white_level(samples[..., :3])
    channels = [_scale_samples(samples[..., :3], white_level)]
    if image.mode == "RGBA":  # opaque is either the colors' white level or 65535
        channels.append(_scale_samples(samples[..., 3], max(white_level, _infer_white_level(samples[..., 3]))))
    return Image.fromarray(np.dstack(channels))
