"""Discovery and decoding of image files, including EXIF orientation, transparency and high bit depths."""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from aggnn.data.bit_depth import convert_to_8_bits
from aggnn.errors import InputError
from aggnn.limits import MAX_PIXELS

# Pillow's decompression bomb limit is process-wide, and lower than the resolution of some phone cameras.
if Image.MAX_IMAGE_PIXELS is not None and Image.MAX_IMAGE_PIXELS < MAX_PIXELS:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# An allowlist, because some of Pillow's other formats run external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_DECODABLE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"}
_DECODABLE_SUFFIXES |= {".avif", ".ppm", ".pgm", ".jp2"}
_CAMERA_RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef"}
# Undecodable formats are included, so that such a file causes an error that names it instead of being skipped.
IMAGE_SUFFIXES = frozenset(_DECODABLE_SUFFIXES | _CAMERA_RAW_SUFFIXES | {".heic", ".heif", ".hif", ".jxl"})
_VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".mpg", ".mpeg", ".3gp"}
_VIDEO_SUFFIXES |= {".3g2", ".ts", ".mts", ".m2ts", ".vob", ".ogv", ".mxf", ".mjpg", ".mjpeg"}
_VIDEO_SUFFIXES |= {".h264", ".h265", ".hevc"}
# A directory search also matches these. Unlike `IMAGE_SUFFIXES`, they never substitute for an annotated file name.
_SEARCH_SUFFIXES = IMAGE_SUFFIXES | _VIDEO_SUFFIXES | {".apng", ".avifs", ".pjpeg", ".jif", ".dib"}
_SEARCH_SUFFIXES |= {".pbm", ".pnm", ".pfm", ".pam", ".j2k", ".jpf", ".jpx"}
_SEARCH_SUFFIXES |= {".psd", ".tga", ".pcx", ".qoi", ".exr", ".hdr", ".jxr", ".dcm"}

_MASK_PAGE, _REDUCED_PAGE = 4, 1  # bits of a TIFF's NewSubfileType
_MAX_THUMBNAIL_DIFFERENCE = 4  # mean, in 8-bit levels, between an undeclared thumbnail and its image at 16 x 16 pixels

_EXIF_TRANSPOSES = {  # by EXIF orientation; 5 to 8 swap width and height
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, slots=True)
class ImageHeader:
    """The (width, height) of an image's stored pixels, and its EXIF orientation from 1 to 8."""

    stored_size: tuple[int, int]
    orientation: int

    @property
    def upright_size(self) -> tuple[int, int]:
        """The (width, height) after the EXIF orientation is applied."""
        return _orient_size(self.stored_size, self.orientation)

    def to_stored_boxes(self, boxes: NDArray[np.float32], size: tuple[int, int]) -> NDArray[np.float32]:
        """Convert xyxy `boxes` [n, 4] on an upright copy of `size` to the stored orientation of that copy."""
        points = boxes.reshape(-1, 2, 2).copy()
        for axis, flipping_orientations in enumerate(((2, 3, 6, 7), (3, 4, 7, 8))):
            if self.orientation in flipping_orientations:
                points[:, :, axis] = size[axis] - points[:, ::-1, axis]
        return (points[:, :, ::-1] if self.orientation >= 5 else points).reshape(-1, 4)


def read_header(path: Path) -> ImageHeader:
    """Read the size and the orientation of the image file `path` without decoding its pixels."""
    with _open_image(path) as image:
        return ImageHeader(image.size, _read_orientation(image))


class DecodedImage(NamedTuple):
    """An RGB image, with the resize and the rotation that remain to be applied to it."""

    image: Image.Image
    box: tuple[float, float, float, float]  # the source region: a JPEG decoded at reduced size may end inside a pixel
    output_size: tuple[int, int]  # before the rotation
    resampling: Image.Resampling
    orientation: int
    original_size: tuple[int, int]  # after the rotation

    def apply_transform(self) -> Image.Image:
        """Resize and rotate the image."""
        result = self.image.resize(self.output_size, self.resampling, self.box)
        result.info = {}  # otherwise loading the result would apply the EXIF orientation again
        return result.transpose(_EXIF_TRANSPOSES[self.orientation]) if self.orientation in _EXIF_TRANSPOSES else result


def load_image(
    source: Path | Image.Image | BytesIO, upright: bool, longer_side: int | None = None, square: bool = False
) -> tuple[Image.Image, tuple[int, int]]:
    """Decode an image as RGB, and optionally orient and resize it.

    Args:
        source: An image file, its bytes, or a PIL image, which is not modified.
        upright: Whether to apply the EXIF orientation to the image and to the returned size.
        longer_side: The exact length in pixels to scale the longer side to, up or down. None preserves the size.
        square: Whether to stretch the shorter side to the same length.

    Returns:
        The RGB image, and the (width, height) of `source` before resizing.

    Raises:
        InputError: `source` is unreadable, corrupt, too large, has several frames or has an unsupported format.
    """
    decoded = decode_image(source, upright, longer_side, square)
    return decoded.apply_transform(), decoded.original_size


def decode_image(
    source: Path | Image.Image | BytesIO, upright: bool, longer_side: int | None, square: bool
) -> DecodedImage:
    """Run the part of `load_image` that reads `source` and can raise `InputError`, with the same parameters."""
    with _open_image(source) as image:
        orientation = _read_orientation(image) if upright else 1
        width, height = image.size
        size = compute_output_size(image.size, longer_side, square)
        resampling = Image.Resampling.BICUBIC if square else Image.Resampling.BILINEAR
        # A JPEG decodes directly at 1/2, 1/4 or 1/8 scale. `draft` mutates the image, so skip it for the caller's.
        draft = image.draft(None, size) if image is not source else None
        rgb = _to_rgb(image)
        rgb.load()
    box = draft[1] if draft else (0, 0, *rgb.size)
    return DecodedImage(rgb, box, size, resampling, orientation, _orient_size((width, height), orientation))


def compute_output_size(size: tuple[int, int], longer_side: int | None, square: bool) -> tuple[int, int]:
    """Return the (width, height) to which `load_image` scales an image of `size` for `longer_side` and `square`."""
    scale = 1.0 if longer_side is None else longer_side / max(size)
    width, height = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    return (max(width, height),) * 2 if square else (width, height)


def copy_image(image: Image.Image) -> Image.Image:
    """Decode the current frame of `image` into an RGB copy with the same orientation."""
    with _open_image(image):
        orientation, result = _read_orientation(image), _to_rgb(image).copy()
    result.info = {}
    result.getexif()[ExifTags.Base.Orientation] = orientation
    return result


def copy_file(path: Path) -> BytesIO | None:
    """Read an image file into a buffer whose `name` is `path`. Return None for any other path, or if that fails."""
    if path.suffix.lower() in _DECODABLE_SUFFIXES:
        with suppress(OSError):  # `decode_image` reports the error
            buffer = BytesIO(path.read_bytes())
            buffer.name = str(path)
            return buffer
    return None


def has_multiple_frames(image: Image.Image) -> bool:
    """Return whether `image` has several frames. An MPO's previews, gain maps and second views do not count."""
    return image.format != "MPO" and getattr(image, "is_animated", False)


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """Check all `paths` eagerly, then iterate over each file and over the images under each directory, sorted."""
    groups: list[Iterable[Path]] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
        if path.is_dir() and next(_walk_directory(path), None) is None:
            raise InputError(f"{path}: this directory contains no image file (such as .jpg, .png, .webp or .tif)")
        groups.append(_walk_directory(path) if path.is_dir() else [path])
    return chain.from_iterable(groups)


def _walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the non-hidden image files under `directory` in sorted order. `ancestors` are its resolved parents."""
    if (real_path := directory.resolve()) in ancestors:  # a symlink cycle
        return
    try:
        with os.scandir(directory) as entries:  # `DirEntry.is_dir` needs no system call per file
            listing = sorted((x.name, os.path.isdir(x) if x.is_symlink() else x.is_dir()) for x in entries)
    except OSError:  # opening the yielded path reports the error, and the search continues
        yield directory
        return
    for name, is_directory in listing:
        if name[0] == ".":
            continue
        if is_directory:
            yield from _walk_directory(directory / name, ancestors | {real_path})
        elif name[name.rfind(".") :].lower() in _SEARCH_SUFFIXES:
            yield directory / name


@contextmanager
def _open_image(source: Path | Image.Image | BytesIO) -> Iterator[Image.Image]:
    """Open `source` without decoding it. Any decoding error in the block becomes an `InputError` that names it."""
    name = source if isinstance(source, Path) else getattr(source, "name", "the input image")
    too_large = f"{name}: more than {MAX_PIXELS:,} pixels; resize it"
    unsupported = f"{name}: not an image in a supported format; save it as JPEG, PNG, WebP or TIFF"

    def check_size(image: Image.Image) -> Image.Image:
        if image.width * image.height > MAX_PIXELS:
            raise InputError(too_large)
        if image.width * image.height == 0:
            raise InputError(f"{name}: the image has no pixels")
        return image

    try:
        if isinstance(source, Image.Image):
            if isinstance(source, ImageFile.ImageFile) and source.tile and source.fp is None:
                raise InputError(f"{name}: its file was closed before its pixels were loaded; call its load() first")
            yield check_size(source)
        elif isinstance(source, Path) and source.suffix.lower() in _CAMERA_RAW_SUFFIXES:
            raise InputError(unsupported)  # Pillow would open it as a TIFF and decode its thumbnail
        elif isinstance(source, Path) and source.suffix.lower() in _VIDEO_SUFFIXES:
            raise InputError(f"{name}: video files are not supported; save each frame as an image file")
        else:
            with Image.open(source, formats=_FORMATS) as image:
                if has_multiple_frames(check_size(image)) and not (image.format == "TIFF" and _seek_only_page(image)):
                    kind = "multi-page" if image.format == "TIFF" else "animated"
                    raise InputError(
                        f"{name}: {kind} {image.format} files are not supported; save each frame as an image file"
                    )
                yield check_size(image)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except UnidentifiedImageError as error:
        raise InputError(unsupported) from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
        cause = getattr(error, "strerror", None) or f"{error}; replace the file"
        raise InputError(f"{name}: cannot read the image: {cause}") from error


def _seek_only_page(tiff: Any) -> bool:
    """Seek to the largest page of `tiff`, and return whether all the other pages are its thumbnails or masks."""
    pages = []  # pixel count, index, and whether the page is declared as a thumbnail
    with suppress(EOFError):
        for index in count():
            with suppress(SyntaxError):  # Pillow has no mode for a mask, but has read its tags
                tiff.seek(index)
            tags, tag = tiff.tag_v2, ExifTags.Base
            if not (subfile_type := tags.get(tag.NewSubfileType, 0)) & _MASK_PAGE:
                is_declared = subfile_type & _REDUCED_PAGE or tags.get(tag.SubfileType) == 2
                pages.append((tags.get(tag.ImageWidth, 0) * tags.get(tag.ImageLength, 0), index, is_declared))
    *other_pages, (max_pixel_count, main_index, _) = sorted(pages)
    if any(pixel_count == max_pixel_count for pixel_count, _, _ in other_pages):
        return False

    @cache
    def compute_preview(index: int) -> NDArray[np.int16]:
        tiff.seek(index)
        return np.asarray(_to_rgb(tiff).resize((16, 16), Image.Resampling.BOX), np.int16)

    is_only_page = all(
        is_declared or np.abs(compute_preview(main_index) - compute_preview(index)).mean() <= _MAX_THUMBNAIL_DIFFERENCE
        for _, index, is_declared in other_pages
    )
    tiff.seek(main_index)
    return is_only_page


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 to 8. A missing or invalid tag gives 1."""
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself, so only the upright pixels exist
        return 1
    try:
        # Bypass the PNG override, which decodes all pixels to find a tag after the image data.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers also ignore corrupt EXIF data
        return 1
    return int(orientation) if orientation in _EXIF_TRANSPOSES else 1


def _orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert `image` to 8-bit RGB, compositing transparent pixels over white."""
    image = convert_to_8_bits(image)
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=foreground)
    return image if image.mode == "RGB" else image.convert("RGB")
