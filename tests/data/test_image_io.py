import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

from aggnn.data.image_io import copy_image, find_images, load_image, read_header
from aggnn.errors import InputError


def create_quadrant_image(size=(96, 64)):
    colors = np.uint8([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [250, 250, 0]]])
    return Image.fromarray(colors).resize(size, Image.Resampling.NEAREST)


def compute_mean_difference(a, b):
    assert (a.size, a.mode) == (b.size, b.mode)
    return np.abs(np.asarray(a, float) - np.asarray(b)).mean()


def create_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_applies_exif_orientation_only_if_upright(tmp_path, suffix, orientation):
    create_quadrant_image().save(path := tmp_path / f"é a{suffix}", exif=create_exif(orientation))
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image)
        assert compute_mean_difference(load_image(image, upright=True)[0], expected) == 0
    header = read_header(path)
    assert (header.stored_size, header.upright_size) == ((96, 64), expected.size)
    stored, size = load_image(path, upright=False)
    assert size == (96, 64) and compute_mean_difference(stored, create_quadrant_image()) < 5
    small, size = load_image(path, upright=True, longer_side=48)
    assert size == expected.size and compute_mean_difference(small, expected.reduce(2)) < 10
    assert compute_mean_difference(load_image(small, upright=True)[0], small) == 0


def test_applies_tiff_orientation_once(tmp_path):
    create_quadrant_image().save(path := tmp_path / "a.tif", exif=create_exif(6))
    image, size = load_image(path, upright=True)
    assert size == read_header(path).upright_size == (64, 96)
    assert compute_mean_difference(image, create_quadrant_image().transpose(Image.Transpose.ROTATE_270)) == 0


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_ignores_corrupt_exif_data(tmp_path, suffix):
    create_quadrant_image().save(path := tmp_path / f"a{suffix}", exif=b"Exif\0\0not a TIFF header")
    assert compute_mean_difference(load_image(path, upright=True)[0], create_quadrant_image()) < 5


@pytest.mark.parametrize(
    ("name", "mode", "color", "options", "expected"),
    [
        ("a.JPG", "CMYK", (0, 255, 255, 0), {}, (255, 0, 0)),
        ("a.jpg", "L", 90, {"progressive": True}, (90, 90, 90)),
        ("a.png", "1", 1, {}, (255, 255, 255)),
        ("a.gif", "P", (10, 20, 30), {}, (10, 20, 30)),
        ("a.png", "P", (10, 20, 30), {"transparency": 0}, (255, 255, 255)),
        ("a.png", "RGBA", (0, 0, 255, 128), {}, (127, 127, 255)),
        ("a.png", "LA", (0, 0), {}, (255, 255, 255)),
        ("a.webp", "RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("a.avif", "RGB", (200, 100, 50), {}, (200, 100, 50)),
        ("a.png", "I;16", 100 * 257, {}, (100, 100, 100)),
        ("a.pgm", "I;16", 100 * 257, {}, (100, 100, 100)),
        ("a.tif", "I;16B", 100 * 257, {}, (100, 100, 100)),
        ("a.tif", "F", 0.4, {}, (102, 102, 102)),
    ],
)
def test_converts_all_modes_to_rgb(tmp_path, name, mode, color, options, expected):
    Image.new(mode, (64, 32), color).save(tmp_path / name, **options)
    image, size = load_image(tmp_path / name, upright=True, longer_side=16)
    assert size == (64, 32) and compute_mean_difference(image, Image.new("RGB", (16, 8), expected)) < 2


@pytest.mark.parametrize(
    ("size", "expected_size"), [((5000, 2), (592, 1)), ((3, 4), (444, 592)), ((592, 100), (592, 100))]
)
def test_resize_sets_exact_longer_side_and_nonzero_sides(tmp_path, size, expected_size):
    create_quadrant_image(size).save(tmp_path / "a.jpg")
    image, original_size = load_image(tmp_path / "a.jpg", upright=True, longer_side=592)
    assert (image.size, original_size) == (expected_size, size)


def test_scaling_is_antialiased():
    stripes = Image.fromarray(np.tile(np.uint8([0, 254]), (300, 150)))
    assert compute_mean_difference(load_image(stripes, True, 20)[0], Image.new("RGB", (20, 20), (127,) * 3)) < 2


def test_decodes_large_jpeg_at_reduced_scale(tmp_path, monkeypatch):
    Image.new("L", (8661, 5773), 90).save(tmp_path / "a.jpg")
    create_quadrant_image().save(tmp_path / "a.png")
    decoded, prepare = [], ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda image: (decoded.append(image.size), prepare(image)))
    assert [read_header(tmp_path / name).upright_size for name in ("a.jpg", "a.png")] == [(8661, 5773), (96, 64)]
    image, size = load_image(tmp_path / "a.jpg", upright=True, longer_side=592)
    assert (image.size, size, decoded) == ((592, 395), (8661, 5773), [(1083, 722)])


def test_does_not_mutate_input_image(tmp_path):
    create_quadrant_image().save(tmp_path / "a.jpg", exif=create_exif(6))
    with Image.open(tmp_path / "a.jpg") as image:
        load_image(image, upright=False)
        load_image(image, upright=True, longer_side=12)
        assert (image.size, image.getpixel((0, 0))[0] > 200, "exif" in image.info) == ((96, 64), True, True)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("height", [12_500, 12_501, 900_000])
def test_enforces_pixel_limit_from_header(tmp_path, height):
    create_quadrant_image().save(path := tmp_path / "a.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, height) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    if height == 12_500:
        assert read_header(path).stored_size == (20_000, 12_500)
    else:
        with pytest.raises(InputError, match=r"a\.png: more than 250,000,000 pixels"):
            load_image(path, upright=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".gif", ".bmp", ".avif"])
def test_error_names_truncated_file(tmp_path, suffix):
    create_quadrant_image().save(path := tmp_path / f"cut{suffix}")
    data = path.read_bytes()
    for length in (0, 5, 20, 40, len(data) // 2, len(data) * 3 // 4):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=f"cut{suffix}: "):
            load_image(path, upright=True, longer_side=24)


def test_error_names_undecodable_file_in_directory(tmp_path):
    (tmp_path / "a.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    create_quadrant_image().save(tmp_path / "b.dng", "TIFF")
    (tmp_path / "c.jpg").symlink_to("gone.jpg")
    Image.new("F", (4, 4), 300.0).save(tmp_path / "d.tif")
    causes = ["save it as JPEG", "save it as JPEG", "No such file", "must be in \\[0, 1\\]"]
    for path, cause in zip(find_images([tmp_path]), causes, strict=True):
        with pytest.raises(InputError, match=f"{path.name}: .*{cause}"):
            load_image(path, upright=True)


def test_searches_directories_in_sorted_order(tmp_path):
    expected = ["in/a b/é.webp", "in/b.JPG", "in/c.jpg/d.png"]
    for name in [*expected[::-1], "in/._b.JPG", "in/.cache/e.jpg", "in/notes.txt", "out/f.png", "explicit.bin"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "out")
    (tmp_path / "out/back").symlink_to(tmp_path / "in")
    paths = find_images([tmp_path / "explicit.bin", tmp_path / "in"])
    assert [str(path.relative_to(tmp_path)) for path in paths] == ["explicit.bin", *expected, "in/link/f.png"]


def test_validates_paths_eagerly(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="gone: no such file"):
        find_images([tmp_path / "notes.txt", tmp_path / "gone"])
    with pytest.raises(InputError, match="contains no image file"):
        find_images([tmp_path])


@pytest.mark.parametrize("suffix", [".gif", ".png", ".apng", ".webp", ".avif", ".tif"])
def test_rejects_multi_frame_file(tmp_path, suffix):
    create_quadrant_image().save(
        tmp_path / f"clip{suffix}", save_all=True, append_images=[create_quadrant_image().rotate(180)]
    )
    (path,) = find_images([tmp_path])
    for read in read_header, lambda path: load_image(path, upright=True):
        with pytest.raises(InputError, match=f"clip{suffix}: (animated|multi-page) .* save each frame"):
            read(path)


def test_rejects_video_in_directory(tmp_path):
    for name in "a.MP4", "b.mov", "c.webm":
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypmp42")
    for path, name in zip(find_images([tmp_path]), ("a.MP4", "b.mov", "c.webm"), strict=True):
        with pytest.raises(InputError, match=f"{name}: video files are not supported"):
            load_image(path, upright=True)


def save_pages(path, *pages):
    """Write a TIFF from pairs of an image and its NewSubfileType."""
    with TiffImagePlugin.AppendingTiffWriter(buffer := BytesIO(), new=True) as file:
        for image, subfile_type in pages:
            image.save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()
    path.write_bytes(buffer.getvalue())


def test_thumbnails_and_masks_are_not_frames(tmp_path):
    image, thumbnail, other = (
        create_quadrant_image(),
        create_quadrant_image((24, 16)),
        create_quadrant_image((24, 16)).rotate(180),
    )
    image.save(path := tmp_path / "a.jpg", "MPO", save_all=True, append_images=[other])
    assert compute_mean_difference(load_image(path, upright=True)[0], image) < 5
    for pages in (
        [(image, 0), (other, 1), (Image.new("1", image.size), 4)],
        [(image, 0), (thumbnail, 0)],
        [(thumbnail, 1), (image, 0)],
    ):
        save_pages(path := tmp_path / "a.tif", *pages)
        assert compute_mean_difference(load_image(path, upright=True)[0], image) == 0
    for pages in [(image, 0), (other, 0)], [(image, 0), (thumbnail, 1), (image, 0)]:
        save_pages(path, *pages)
        with pytest.raises(InputError, match="multi-page TIFF"):
            load_image(path, upright=True)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_a_copy_keeps_its_orientation_after_the_file_is_closed(tmp_path, suffix):
    create_quadrant_image().save(path := tmp_path / f"a{suffix}", exif=create_exif(6))
    with Image.open(path) as image, Image.open(path) as unloaded_image:
        copy = copy_image(image)
    assert compute_mean_difference(load_image(copy, upright=True)[0], load_image(path, upright=True)[0]) == 0
    with pytest.raises(InputError, match="closed"):
        copy_image(unloaded_image)
