"""A random crop that keeps a medium's size, and so its tokens."""

import math
import random
from typing import Any

from torchvision.transforms.v2.functional import InterpolationMode, resized_crop

from vlmtune.tasks.chat.strands import Medium

SMALLEST_AREA = 0.5


def random_crop(pixels: Any, medium: Medium, seed: int, step: int) -> Any:
    """There is no flip, which would turn every "left" in an answer into a lie."""
    chance = random.Random(f"{seed} {step} {medium.key}")
    height, width = medium.info.height, medium.info.width
    scale = math.sqrt(chance.uniform(SMALLEST_AREA, 1))
    kept_height, kept_width = max(1, round(height * scale)), max(1, round(width * scale))
    top, left = chance.randint(0, height - kept_height), chance.randint(0, width - kept_width)
    return resized_crop(
        pixels, top, left, kept_height, kept_width, [height, width], InterpolationMode.BICUBIC
    )
