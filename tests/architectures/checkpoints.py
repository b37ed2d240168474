"""Tiny checkpoints of the four older models, with the files that their publishers ship."""

import base64
import io
import json
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, TokenizersBackend

from vlmtune.architectures.registry import find

PARITY = Path(__file__).parents[1] / "data" / "parity"
MPT_CASES = ["mpt/alibi-prefix", "mpt/learned-qkln", "mpt/mqa-seqid", "mpt/rope-gqa"]
CASES = [*MPT_CASES, "phi3v", "mplug-owl", "qwen-vl"]
NAMES = ["mpt", "phi3v", "mplug-owl", "qwen-vl"]
TEXT = [
    "The following is a conversation between a curious human and AI assistant.",
    "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    "Human: What colour is the picture? AI: red green blue yellow",
    "system user assistant User: Assistant: You are a helpful assistant. Picture",
] * 4
QWEN_MERGES = [
    b"\n\n",
    b"er",
    b"us",
    b"user",
    b"an",
    b"st",
    b"ss",
    b"re",
    b"red",
    b" a",
    b"he",
    b" t",
    b" the",
]


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def architecture_of(folder):
    return find(read_config(folder)["model_type"])


def load(folder, **options):
    return architecture_of(folder).model_class.from_pretrained(folder, **options)


def load_processor(folder):
    return architecture_of(folder).processor_class.from_pretrained(folder)


def load_case(name, **options):
    return load(PARITY / name, **options), load_file(PARITY / name / "case.safetensors")


def build(config):
    """A model with random weights large enough for every part to matter."""
    architecture = find(config["model_type"])
    torch.manual_seed(0)
    model = architecture.model_class(architecture.config_class.from_dict(config))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=0.15)
    return model.eval()


def write_byte_level_tokenizer(folder, special=("<|endoftext|>",), **options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(TEXT, trainer)
    TokenizersBackend(tokenizer_object=backend, eos_token=special[0], **options).save_pretrained(folder)


def write_sentencepiece(folder, tokenizer_class):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=model,
        model_type="bpe",
        vocab_size=440,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    described = {
        "tokenizer_class": tokenizer_class,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(described))


def qwen_ranks():
    return {token: rank for rank, token in enumerate([*(bytes([n]) for n in range(256)), *QWEN_MERGES])}


def _mpt(folder):
    write_byte_level_tokenizer(folder)
    return read_config(PARITY / "mpt/alibi-prefix") | {"vocab_size": 512, "max_seq_len": 256}


def _phi3v(folder):
    write_sentencepiece(folder, "LlamaTokenizer")
    tokenizer = LlamaTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|assistant|>", "<|system|>", "<|end|>", "<|user|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<|' + m['role'] + '|>' + m['content'] }}{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text((PARITY / "phi3v/preprocessor_config.json").read_text())
    (folder / "processor_config.json").write_text('{"auto_map": {"AutoProcessor": "remote.Phi3VProcessor"}}')
    config = read_config(PARITY / "phi3v") | {"vocab_size": 448, "num_hidden_layers": 6}
    config["vision_config"]["image_size"] = 56
    return config


def _mplug_owl(folder):
    write_sentencepiece(folder, "MplugOwlTokenizer")
    config = read_config(PARITY / "mplug-owl")
    config["text_config"] |= {"vocab_size": 440, "max_position_embeddings": 512, "pad_token_id": -1}
    return config


def _qwen_vl(folder):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in qwen_ranks().items()]
    (folder / "qwen.tiktoken").write_text("".join(lines))
    described = {
        "tokenizer_class": "QWenTokenizer",
        "auto_map": {"AutoTokenizer": ["remote.QWenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    config = read_config(PARITY / "qwen-vl") | {"vocab_size": 512, "seq_length": 512, "num_hidden_layers": 2}
    config |= {"hidden_size": 32, "kv_channels": 8, "max_position_embeddings": 2048}
    config["visual"] |= {
        "image_size": 56,
        "output_dim": 32,
        "n_queries": 4,
        "image_start_id": len(lines) + 214,
    }
    return config


def write_checkpoint(name, folder, **config_changes):
    """Any attempt to run the checkpoint's own code raises."""
    folder.mkdir(parents=True, exist_ok=True)
    writers = {"mpt": _mpt, "phi3v": _phi3v, "mplug-owl": _mplug_owl, "qwen-vl": _qwen_vl}
    config = writers[name](folder) | config_changes
    config["auto_map"] = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    build(config).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')\n")
    return folder
