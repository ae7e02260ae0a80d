"""Strong edits that turn an image into a copy to be detected."""

import io
import math
from random import Random

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

# JPEG's 8-pixel blocks would erase a tiny image and barely touch a huge one, so the shorter side
# is first brought into this range. Every other strength is a share of the side.
_SIDES = (64, 512)


def strong_edit(image: Image.Image, seed: str) -> Image.Image:
    """Rotate, crop, recolour, partly cover, blur and compress an RGB image, as ``seed`` decides."""
    random = Random(seed)
    image = _rotate_and_crop(_at_working_size(image), random)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(0.6, 1.4))
    _cover(image, random)
    image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.01) * min(image.size)))
    compressed = io.BytesIO()
    image.save(compressed, "JPEG", quality=int(random.uniform(10, 50)))
    return Image.open(compressed).convert("RGB")


def _at_working_size(image: Image.Image) -> Image.Image:
    side = min(max(min(image.size), _SIDES[0]), _SIDES[1])
    width, height = (min(round(n * side / min(image.size)), 8 * side) for n in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _rotate_and_crop(image: Image.Image, random: Random) -> Image.Image:
    """Turn by up to 15 degrees, and keep 50 to 90% of the area."""
    image = image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
    share = math.sqrt(random.uniform(0.5, 0.9))
    return image.crop(_place(image, share, share, random))


def _cover(image: Image.Image, random: Random) -> None:
    """Paint a box of one colour over 2 to 12% of the area."""
    box = _place(image, random.uniform(0.15, 0.35), random.uniform(0.15, 0.35), random)
    ImageDraw.Draw(image).rectangle(box, tuple(int(256 * random.random()) for _ in "RGB"))


def _place(
    image: Image.Image, width_share: float, height_share: float, random: Random
) -> tuple[int, int, int, int]:
    """A box of this relative size, anywhere inside the image."""
    width, height = round(image.width * width_share), round(image.height * height_share)
    left = round(random.random() * (image.width - width))
    top = round(random.random() * (image.height - height))
    return left, top, left + width, top + height
