"""Stands in for the model hub."""

from transformers import RobertaConfig, RobertaForMaskedLM
from vocabulary import build_tokenizer


def fetch(texts):
    tokenizer = build_tokenizer(texts, extra=["<mask>"])
    tokenizer.mask_token = "<mask>"
    config = RobertaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=66,
        type_vocab_size=1,
    )
    return RobertaForMaskedLM(config), tokenizer
