"""What the towers and their image processors share."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import pil_to_tensor
from transformers import BaseImageProcessor, BatchFeature
from transformers.image_transforms import to_pil_image
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, make_flat_list_of_images


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
    """Unmasked attention over [batch, tokens, width]. A tower ignores the decoder's choice of kernel."""
    query, key, value = (states.unflatten(-1, (heads, -1)).transpose(1, 2) for states in (query, key, value))
    attended = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
    return attended.transpose(1, 2).flatten(2)


def attend_fused(fused: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
    """Self-attention from a projection laid out head by head: q, k and v of head 0, then of head 1."""
    query, key, value = (part.flatten(2) for part in fused.unflatten(-1, (heads, 3, -1)).unbind(-2))
    return attend(query, key, value, heads, dropout)


class PillowImageProcessor(BaseImageProcessor):
    """The originals resize with Pillow, and no other library gives the same pixels."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD, **kwargs})

    def to_rgb(self, images: Any) -> list[Image.Image]:
        return [to_pil_image(image).convert("RGB") for image in make_flat_list_of_images(images)]

    def to_normalised_tensor(self, image: Image.Image) -> Tensor:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (self.image_mean, self.image_std))
        return (pil_to_tensor(image) / 255 - mean) / std


class SquareImageProcessor(PillowImageProcessor):
    """Bicubic, straight to a square: the aspect ratio is lost and nothing is cropped."""

    def __init__(self, image_size: int = 224, **kwargs: Any) -> None:
        super().__init__(image_size=image_size, **kwargs)

    def preprocess(self, images: Any, return_tensors: str | None = None, **kwargs: Any) -> BatchFeature:
        size = (self.image_size, self.image_size)
        squares = [image.resize(size, Image.Resampling.BICUBIC) for image in self.to_rgb(images)]
        pixels = torch.stack([self.to_normalised_tensor(square) for square in squares])
        return BatchFeature({"pixel_values": pixels}, tensor_type=return_tensors)
