"""Detection of JPEG files that libjpeg can decode without further processing.

`Image.open` makes about 300 Python calls per JPEG file. They hold the GIL, which limits a GPU's throughput.
"""

from io import BytesIO
from pathlib import Path

_START_OF_IMAGE, _START_OF_SCAN, _APP1 = b"\xff\xd8", 0xDA, 0xE1
_HUFFMAN_FRAMES = 0xC0, 0xC1, 0xC2  # baseline, extended and progressive


def read_plain_jpeg(source: Path | BytesIO) -> tuple[bytes, tuple[int, int]] | None:
    """Return the bytes, width and height of an 8-bit color JPEG file without EXIF or XMP data, or else None.

    Raises:
        OSError: `source` cannot be read.
    """
    if isinstance(source, BytesIO):
        data = source.getvalue()
    elif str(source).lower().endswith((".jpg", ".jpeg")):
        with open(source, "rb", buffering=0) as file:
            data = file.readall()
    else:
        return None
    offset, end, size = 2, len(data) - 10, None
    while data[:2] == _START_OF_IMAGE and offset < end and data[offset] == 0xFF and data[offset + 1] != _APP1:
        marker = data[offset + 1]
        if marker == _START_OF_SCAN:
            return (data, size) if size and 0 not in size else None
        if marker in _HUFFMAN_FRAMES and data[offset + 4] == 8 and data[offset + 9] == 3:
            size = data[offset + 7] << 8 | data[offset + 8], data[offset + 5] << 8 | data[offset + 6]
        offset += 2 + (data[offset + 2] << 8 | data[offset + 3])
    return None
