from typing import Any, Self

from vlmtune.architectures.checkpoint_processor import PARTS_MACRO, CheckpointProcessor, has_token
from vlmtune.architectures.mpt.config import MPTConfig

# Joins each message's parts, so that a tokenizer's own template, written for strings, can follow.
_JOIN_PARTS = PARTS_MACRO + (
    "{%- set joined = namespace(messages=[]) -%}"
    "{%- for message in messages -%}"
    "{%- set text %}{% call(part) parts(message.content) %}{{ part.text }}{% endcall %}{% endset -%}"
    "{%- set joined.messages = joined.messages + [{'role': message.role, 'content': text}] -%}"
    "{%- endfor -%}"
    "{%- set messages = joined.messages -%}"
)
_CHATML = (
    r"{% for message in messages %}"
    r"{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    r"{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_PLAIN = (
    r"{% for message in messages %}"
    r"{{ message.role | capitalize + ': ' + message.content }}"
    r"{{ eos_token if message.role == 'assistant' }}{{ '\n' }}"
    r"{% endfor %}"
    r"{% if add_generation_prompt %}Assistant:{% endif %}"
)


class MPTProcessor(CheckpointProcessor):
    """Text only. Dialogues follow the tokenizer's template, else ChatML if it has those tokens."""

    config_class = MPTConfig

    def __init__(self, tokenizer: Any, chat_template: str | None = None) -> None:
        super().__init__(tokenizer, chat_template=chat_template)

    def prepare_inputs_layout(self, text: Any = None, **kwargs: Any) -> Any:
        """One text makes a batch of one, as it does with every processor that takes media."""
        return super().prepare_inputs_layout(text=[text] if isinstance(text, str) else text, **kwargs)

    @classmethod
    def from_checkpoint(cls, config: MPTConfig, tokenizer: Any, source: str, hub: dict[str, Any]) -> Self:
        if tokenizer.chat_template:
            template = tokenizer.get_chat_template()
        else:
            template = _CHATML if has_token(tokenizer, "<|im_end|>") else _PLAIN
        return cls(tokenizer, _JOIN_PARTS + template)
