"""Turning an image file into 8-bit RGB, by its content and whatever its name."""

import hashlib
import io
import warnings
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sslbench.runtime.errors import UsageError

MAX_PIXELS = 80_000_000

# Pillow knows more, but hands some of them (EPS) to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"

# MAX_PIXELS is stricter than the size that Pillow warns of, and damaged EXIF harms no pixel.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(possibly )?corrupt EXIF", module=r"PIL\.")


class Decoding(Enum):
    """What is done with a file besides decoding it."""

    AS_VIEWED = "as viewed"
    """Users' photos: turned upright by EXIF, and white where transparent."""
    AS_STORED = "as stored"
    """The named datasets, as in the published protocols: EXIF and alpha are ignored."""
    TRUNCATED_TOO = "as stored, truncated too"
    """Oxford and Paris, whose protocol also takes a JPEG that ends early."""


class UnreadableImage(UsageError):
    """A file or an item that gives no image."""

    def __init__(self, message: str) -> None:
        # DataLoader raises a worker's error anew, with the worker's traceback before the message.
        super().__init__(message.rpartition(f"{__name__}.{type(self).__name__}: ")[2].strip())


def unreadable(path: Path, reason: str) -> UnreadableImage:
    return UnreadableImage(
        f"Cannot read the image {path}: {reason}. Replace or remove it, or pass --skip-corrupt."
    )


def decode(path: Path, decoding: Decoding, sha256: bytes | None = None) -> Image.Image:
    """The first frame of the file, in RGB. With ``sha256``, the file must still have that hash."""
    try:
        with path.open("rb") as file:
            if not file.peek(1):
                raise ValueError("the file is empty")
            may_be_cut = decoding is Decoding.TRUNCATED_TOO and file.peek(2).startswith(JPEG_START)
            if not (sha256 or may_be_cut):
                return _decode(file, decoding)
            content = file.read()
        if sha256 and hashlib.sha256(content).digest() != sha256:
            raise UsageError(
                f"The image {path} changed while this command ran. Nothing was kept of its new "
                "content. Run the command again once the files are no longer being written."
            )
        # What Pillow does under LOAD_TRUNCATED_IMAGES, a switch that all threads share.
        return _decode(io.BytesIO(content + _JPEG_END if may_be_cut else content), decoding)
    except UnidentifiedImageError as error:
        raise unreadable(path, f"it is none of {', '.join(_formats())}") from error
    except Image.DecompressionBombError as error:
        raise unreadable(path, f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except (MemoryError, UsageError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types on damaged files.
        raise unreadable(path, getattr(error, "strerror", None) or str(error)) from error


def has_image_header(path: Path) -> bool:
    try:
        Image.open(path, formats=_formats()).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _decode(file: io.BufferedReader | io.BytesIO, decoding: Decoding) -> Image.Image:
    stored = Image.open(file, formats=_formats())
    if stored.width * stored.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    stored.load()
    if decoding is Decoding.AS_VIEWED:
        # Viewers too show a photo with unreadable EXIF as stored. In place, the turn is made before
        # the EXIF block is rewritten, which fails on some cameras' blocks.
        with suppress(Exception):
            ImageOps.exif_transpose(stored, in_place=True)
    return to_rgb(stored, over_white=decoding is Decoding.AS_VIEWED)


def to_rgb(image: Image.Image, *, over_white: bool) -> Image.Image:
    image = _eight_bits(image) if image.mode.startswith(("I", "F")) else image
    if over_white and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale, which Pillow's own conversion would clip at 255."""
    values = np.asarray(image, np.float32)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values lie outside 0 to {white}")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
