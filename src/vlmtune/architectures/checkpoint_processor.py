"""Builds a processor from an original checkpoint, which describes none, or from a folder that one saved."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from transformers import (
    AddedToken,
    AutoTokenizer,
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedConfig,
    ProcessorMixin,
    TokenizersBackend,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config, tokenizer_class_from_name
from transformers.utils import cached_file

from vlmtune.findings import Finding, InputError

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "token", "revision", "subfolder")
_TOKENIZER_FILES = {
    "tokenizer.json": TokenizersBackend,
    "tokenizer.model": LlamaTokenizer,
    "vocab.json": GPT2Tokenizer,
}

# Templates begin with this, so that a message's content may be a plain string too.
PARTS_MACRO = (
    "{%- macro parts(content) -%}"
    "{%- if content is string %}{{ caller({'type': 'text', 'text': content}) }}"
    "{%- else %}{% for part in content %}{{ caller(part) }}{% endfor %}{% endif -%}"
    "{%- endmacro -%}"
)


class CheckpointProcessor(ProcessorMixin, ABC):
    config_class: ClassVar[Any]
    media_processors: ClassVar[dict[str, Any]] = {}

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **kwargs: Any) -> Self:
        hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
        tokenizer = cls.load_tokenizer(str(source), hub)
        saved, _ = cls.get_processor_dict(source, **hub)
        if "format_version" in saved:
            media = {name: kind.from_dict(saved[name]) for name, kind in cls.media_processors.items()}
            return cls.from_dict({**saved, **media, "tokenizer": tokenizer})
        config = cls.config_class.from_pretrained(source, **hub)
        _name_stop_and_padding(tokenizer, getattr(config.get_text_config(), "eos_token_id", None))
        return cls.from_checkpoint(config, tokenizer, str(source), hub)

    @classmethod
    @abstractmethod
    def from_checkpoint(cls, config: Any, tokenizer: Any, source: str, hub: dict[str, Any]) -> Self:
        """The processor that an original checkpoint's config and tokenizer imply."""

    @classmethod
    def load_tokenizer(cls, source: str, hub: dict[str, Any]) -> Any:
        """A class that exists only in the checkpoint's own code gives way to the stock one for its files."""
        described = get_tokenizer_config(source, **hub)
        named = described.get("tokenizer_class")
        if named and "auto_map" not in described and tokenizer_class_from_name(named):
            # The blank config keeps AutoTokenizer from reading config.json with a native class.
            blank = PreTrainedConfig()
            return AutoTokenizer.from_pretrained(source, config=blank, trust_remote_code=False, **hub)
        for name, tokenizer_class in _TOKENIZER_FILES.items():
            if find_file(source, name, hub):
                return tokenizer_class.from_pretrained(source, **hub)
        raise InputError(
            unfit_tokenizer(f"{source} holds no tokenizer.", "Copy the model's tokenizer files into it.")
        )

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "format_version": 1}


def find_file(source: str, name: str, hub: dict[str, Any]) -> str | None:
    try:
        return cached_file(source, name, **hub)
    except OSError:
        return None


def unfit_tokenizer(message: str, fix: str = "Use the tokenizer that belongs to this model.") -> Finding:
    return Finding("unfit-tokenizer", message, fix)


def has_token(tokenizer: Any, token: str) -> bool:
    """Whether text that spells `token` always becomes that one token."""
    return token in tokenizer.get_added_vocab()


def place_tokens(tokenizer: Any, tokens: Sequence[str], first_id: int) -> None:
    """Give `tokens` consecutive ids from `first_id`, where the model looks for them."""
    size = len(tokenizer)
    fillers = [f"<|unused_{index}|>" for index in range(size, first_id)]
    added = [AddedToken(token, special=True, normalized=False) for token in (*fillers, *tokens)]
    tokenizer.add_tokens(added, special_tokens=True)
    if tokenizer.convert_tokens_to_ids(list(tokens)) != list(range(first_id, first_id + len(tokens))):
        raise InputError(
            unfit_tokenizer(
                f"The model needs {tokens[0]} at id {first_id}, but the tokenizer, of {size} tokens, "
                "has another token there."
            )
        )


def _name_stop_and_padding(tokenizer: Any, eos_token_id: Any) -> None:
    if tokenizer.eos_token is None and isinstance(eos_token_id, int):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(eos_token_id)
    if tokenizer.eos_token is None:
        raise InputError(
            unfit_tokenizer(
                "The tokenizer has no end-of-text token.", "Set eos_token in tokenizer_config.json."
            )
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
