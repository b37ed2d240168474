import math
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import BatchFeature
from transformers.image_utils import make_flat_list_of_images

from vlmtune.architectures.checkpoint_processor import (
    PARTS_MACRO,
    CheckpointProcessor,
    find_file,
    has_token,
    place_tokens,
)
from vlmtune.architectures.phi3v.config import Phi3VConfig
from vlmtune.architectures.vision import PillowImageProcessor

_TEMPLATE = PARTS_MACRO + (
    r"{{ bos_token or '' }}"
    r"{% for message in messages %}"
    r"{{ '<|' + message.role + '|>\n' }}"
    r"{% call(part) parts(message.content) %}"
    r"{{ '<|image_slot|>\n' if part.type == 'image' else part.text }}"
    r"{% endcall %}"
    r"{{ '<|end|>' + '\n' }}"
    r"{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)


class Phi3VImageProcessor(PillowImageProcessor):
    """The HD transform: a global view, then up to `num_crops` tiles row by row, then zeros."""

    model_input_names = ["pixel_values", "image_sizes"]

    def __init__(self, num_crops: int = 16, tile_size: int = 336, tile_side: int = 12, **kwargs: Any) -> None:
        super().__init__(num_crops=num_crops, tile_size=tile_size, tile_side=tile_side, **kwargs)

    def preprocess(self, images: Any, return_tensors: str | None = None, **kwargs: Any) -> BatchFeature:
        images = make_flat_list_of_images(images)
        if all(getattr(image, "is_meta", False) for image in images):
            # Only the number of tokens is wanted, and the sizes alone decide it.
            shapes = [(image.shape[-1], image.shape[-2]) for image in images]
            pixels = torch.empty(
                len(images), self.num_crops + 1, 3, self.tile_size, self.tile_size, device="meta"
            )
        else:
            pictures = self.to_rgb(images)
            shapes = [picture.size for picture in pictures]
            pixels = torch.stack(
                [self._cut(self.to_normalised_tensor(self._paint(each))) for each in pictures]
            )
        sizes = [self._whole_tiles(self._fit(*shape))[::-1] for shape in shapes]
        outputs = {
            "pixel_values": pixels,
            "image_sizes": sizes,
            "num_img_tokens": [self._count_tokens(*size) for size in sizes],
        }
        return BatchFeature(outputs, tensor_type=return_tensors)

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        """The largest size of this shape whose long side is whole tiles, within `num_crops` of them."""
        if width < height:
            return self._fit(height, width)[::-1]
        aspect = width / height
        columns = max(n for n in range(1, self.num_crops + 1) if n * math.ceil(n / aspect) <= self.num_crops)
        return columns * self.tile_size, max(1, int(columns * self.tile_size / aspect))

    def _whole_tiles(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = (math.ceil(side / self.tile_size) * self.tile_size for side in size)
        return width, height

    def _paint(self, image: Image.Image) -> Image.Image:
        """The image, resized and centred on white."""
        if image.width < image.height:
            # Pillow rounds between its two passes, so resizing a portrait as it stands gives other pixels.
            landscape = self._paint(image.transpose(Image.Transpose.TRANSPOSE))
            return landscape.transpose(Image.Transpose.TRANSPOSE)
        resized = image.resize(self._fit(*image.size), Image.Resampling.BILINEAR)
        canvas = Image.new("RGB", self._whole_tiles(resized.size), "white")
        canvas.paste(resized, (0, (canvas.height - resized.height) // 2))
        return canvas

    def _cut(self, canvas: Tensor) -> Tensor:
        size = self.tile_size
        overview = functional.interpolate(canvas[None], size=(size, size), mode="bicubic")
        tiles = canvas.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4).flatten(0, 1)
        return torch.cat([overview, tiles, canvas.new_zeros(self.num_crops - len(tiles), 3, size, size)])

    def _count_tokens(self, height: int, width: int) -> int:
        rows, columns = height // self.tile_size, width // self.tile_size
        return self.tile_side**2 * (rows * columns + 1) + self.tile_side * (rows + 1) + 1


class Phi3VProcessor(CheckpointProcessor):
    config_class = Phi3VConfig
    media_processors = {"image_processor": Phi3VImageProcessor}
    image_token = "<|image_slot|>"

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None) -> None:
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    @classmethod
    def from_checkpoint(cls, config: Phi3VConfig, tokenizer: Any, source: str, hub: dict[str, Any]) -> Self:
        described = {}
        if find_file(source, "preprocessor_config.json", hub):
            described, _ = Phi3VImageProcessor.get_image_processor_dict(source, **hub)
        geometry = {"tile_size": config.vision_config.image_size, "tile_side": config.tile_side}
        place_tokens(tokenizer, [cls.image_token], config.image_token_id)
        template = (
            _TEMPLATE if has_token(tokenizer, "<|end|>") else _TEMPLATE.replace("'<|end|>'", "eos_token")
        )
        return cls(Phi3VImageProcessor(**{**described, **geometry}), tokenizer, template)

    @property
    def unused_input_names(self) -> list[str]:
        return ["num_img_tokens", "token_type_ids"]

    def replace_image_token(self, image_inputs: dict[str, Any], image_idx: int, **kwargs: Any) -> str:
        return self.image_token * int(image_inputs["num_img_tokens"][image_idx])

    def save_pretrained(self, save_directory: Any, **kwargs: Any) -> list[str]:
        # The original code reads only preprocessor_config.json.
        written = self.image_processor.save_pretrained(save_directory)
        return [*written, *super().save_pretrained(save_directory, **kwargs)]
