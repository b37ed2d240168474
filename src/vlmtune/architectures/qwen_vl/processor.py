from pathlib import Path
from typing import Any, Self

from vlmtune.architectures.checkpoint_processor import (
    PARTS_MACRO,
    CheckpointProcessor,
    find_file,
    has_token,
    place_tokens,
)
from vlmtune.architectures.qwen_vl.config import QWenConfig
from vlmtune.architectures.qwen_vl.tokenizer import IMAGE_TOKENS, TIKTOKEN_FILE, read_tiktoken
from vlmtune.architectures.vision import SquareImageProcessor

_TEMPLATE = PARTS_MACRO + (
    r"{% set pictures = namespace(count=0) %}"
    r"{% if messages[0].role != 'system' %}"
    r"{{ '<|im_start|>system\nYou are a helpful assistant.' + '<|im_end|>' + '\n' }}"
    r"{% endif %}"
    r"{% for message in messages %}"
    r"{{ '<|im_start|>' + message.role + '\n' }}"
    r"{% call(part) parts(message.content) %}"
    r"{% if part.type == 'image' %}"
    r"{% set pictures.count = pictures.count + 1 %}"
    r"{{ 'Picture ' ~ pictures.count ~ ': <img><imgpad></img>\n' }}"
    r"{% else %}{{ part.text }}{% endif %}"
    r"{% endcall %}"
    r"{{ '<|im_end|>' + '\n' }}"
    r"{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


class QWenVLProcessor(CheckpointProcessor):
    config_class = QWenConfig
    media_processors = {"image_processor": SquareImageProcessor}
    image_token = "<imgpad>"

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        chat_template: str | None = None,
        image_seq_length: int = 256,
    ) -> None:
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        self.image_seq_length = image_seq_length
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    @classmethod
    def from_checkpoint(cls, config: QWenConfig, tokenizer: Any, source: str, hub: dict[str, Any]) -> Self:
        place_tokens(tokenizer, IMAGE_TOKENS, config.visual["image_start_id"])
        template = _TEMPLATE
        if not has_token(tokenizer, "<|im_end|>"):
            template = template.replace("'<|im_end|>'", "eos_token")
        return cls(
            SquareImageProcessor(config.visual["image_size"]), tokenizer, template, config.image_seq_length
        )

    @classmethod
    def load_tokenizer(cls, source: str, hub: dict[str, Any]) -> Any:
        ranks = find_file(source, TIKTOKEN_FILE, hub)
        if ranks is None:
            return super().load_tokenizer(source, hub)
        converted = find_file(source, "tokenizer.json", hub)
        tokenizer = super().load_tokenizer(source, hub) if converted else read_tiktoken(ranks)
        tokenizer.tiktoken_ranks = Path(ranks).read_bytes()
        return tokenizer

    def replace_image_token(self, image_inputs: dict[str, Any], image_idx: int, **kwargs: Any) -> str:
        return self.image_token * self.image_seq_length

    def save_pretrained(self, save_directory: Any, **kwargs: Any) -> list[str]:
        written = super().save_pretrained(save_directory, **kwargs)
        if ranks := getattr(self.tokenizer, "tiktoken_ranks", None):
            # The only tokenizer file that the original code reads.
            Path(save_directory, TIKTOKEN_FILE).write_bytes(ranks)
        return written
