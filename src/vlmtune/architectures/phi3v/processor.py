import math
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import BatchFeature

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
        canvases = [self.to_normalised_tensor(self._fit_to_tiles(image)) for image in self.to_rgb(images)]
        sizes = [list(canvas.shape[1:]) for canvas in canvases]
        outputs = {
            "pixel_values": torch.stack([self._cut(canvas) for canvas in canvases]),
            "image_sizes": sizes,
            "num_img_tokens": [self._count_tokens(*size) for size in sizes],
        }
        return BatchFeature(outputs, tensor_type=return_tensors)

    def _fit_to_tiles(self, image: Image.Image) -> Image.Image:
        if image.width < image.height:
            landscape = self._fit_to_tiles(image.transpose(Image.Transpose.TRANSPOSE))
            return landscape.transpose(Image.Transpose.TRANSPOSE)
        aspect = image.width / image.height
        columns = max(n for n in range(1, self.num_crops + 1) if n * math.ceil(n / aspect) <= self.num_crops)
        width = columns * self.tile_size
        height = max(1, int(width / aspect))
        canvas = Image.new("RGB", (width, math.ceil(height / self.tile_size) * self.tile_size), "white")
        canvas.paste(
            image.resize((width, height), Image.Resampling.BILINEAR), (0, (canvas.height - height) // 2)
        )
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
