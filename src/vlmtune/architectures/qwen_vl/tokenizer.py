"""Reads `qwen.tiktoken` into an ordinary fast tokenizer."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

from vlmtune.architectures.checkpoint_processor import unfit_tokenizer
from vlmtune.findings import InputError

TIKTOKEN_FILE = "qwen.tiktoken"
IMAGE_TOKENS = ("<img>", "</img>", "<imgpad>")

_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The original encodes a turn's header apart from its content, so their newlines never merge.
_TURN_HEADER = r"\A(?:system|user|assistant)\n"
# These are in no data file: they follow the last rank in this order.
_SPECIAL_TOKENS = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *(f"<|extra_{index}|>" for index in range(205)),
)
# Part of an answer's text, so decoding has to keep them.
_GROUNDING_TOKENS = ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>")
IMAGE_START_AFTER_END_OF_TEXT = len(_SPECIAL_TOKENS) + len(_GROUNDING_TOKENS)


class _LocalConverter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """The stock reader needs the tiktoken package, and caches a file by its path alone."""
        lines = Path(tiktoken_url).read_text(encoding="utf-8-sig").splitlines()
        pairs = (line.split() for line in lines if line.strip())
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}


def read_tiktoken(path: str) -> Any:
    try:
        backend = _LocalConverter(path, pattern=_PIECES).converted()
    except ValueError as error:
        message = f"{path} is not a list of base64 tokens and their ranks ({error})."
        raise InputError(unfit_tokenizer(message, "Download the file again.")) from error
    backend.normalizer = normalizers.NFC()
    header = pre_tokenizers.Split(Regex(_TURN_HEADER), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [header, backend.pre_tokenizer[0], backend.pre_tokenizer[1]]
    )
    backend.add_special_tokens(list(_SPECIAL_TOKENS))
    backend.add_tokens(list(_GROUNDING_TOKENS))
    backend.add_special_tokens(list(IMAGE_TOKENS))
    return TokenizersBackend(
        tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|endoftext|>", model_max_length=8192
    )
