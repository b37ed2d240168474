"""Random models with the published sizes, or small ones of the same make, and their stock processors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as T
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.workloads import WORDS

# Weights this large make attention matter in a narrow model, so that a wrong mask shows.
SMALL_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "initializer_range": 0.1,
}
SMALL_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
}


def _tokenizer(start: str, end: str, **named: str) -> Any:
    """One token for each word of the benchmarks' rows. The models' tables keep their full size."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SMALL_TEXT["vocab_size"],
        special_tokens=["<pad>", "<bos>", start, end, *named.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" ".join(WORDS * 2), "user", "assistant", "model", "Describe"], trainer)
    return T.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<bos>", eos_token=end, extra_special_tokens=named
    )


def _ids(tokenizer: Any) -> dict[str, int]:
    return {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}


def _template(opening: str, start: str, end: str, assistant: str, image: str) -> str:
    return (
        f"{opening}{{% for m in messages %}}"
        f"{start}{{{{ ('{assistant}' if m.role == 'assistant' else m.role) + '\\n' }}}}"
        f"{{% for part in m.content %}}{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}"
        f"{{{{ '{end}\\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '{start}{assistant}\\n' }}}}{{% endif %}}"
    )


def _qwen(classes: tuple[Any, Any, Any], text: dict, tower: dict, **more: Any) -> tuple[Any, Any]:
    config_class, processor_class, video_class = classes
    marks = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    tokenizer = _tokenizer(
        "<|im_start|>", "<|im_end|>", **{f"{k}_token": f"<|{v}|>" for k, v in marks.items()}
    )
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in marks.items()}
    config = config_class(text_config=text | _ids(tokenizer), vision_config=tower, **ids, **more)
    images = T.Qwen2VLImageProcessor(
        size={"shortest_edge": 56**2, "longest_edge": 3584**2}, patch_size=tower["patch_size"]
    )
    template = _template(
        "", "<|im_start|>", "<|im_end|>", "assistant", "<|vision_start|><|image_pad|><|vision_end|>"
    )
    return config, processor_class(images, tokenizer, video_class(), chat_template=template)


def qwen2_5_vl_7b(small: bool) -> tuple[Any, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3] if small else [16, 24, 24]}
    text = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rope,
    }
    tower = {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
        "patch_size": 14,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }
    if small:
        text |= SMALL_TEXT
        tower |= SMALL_QWEN_TOWER | {"fullatt_block_indexes": [1]}
    return _qwen((T.Qwen2_5_VLConfig, T.Qwen2_5_VLProcessor, T.Qwen2VLVideoProcessor), text, tower)


def qwen3_vl_2b(small: bool) -> tuple[Any, Any]:
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2] if small else [24, 20, 20]}
    text = {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "rope_parameters": rope,
    }
    tower = {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "out_hidden_size": 2048,
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [5, 11, 17],
    }
    if small:
        text |= SMALL_TEXT | {"head_dim": 16}
        tower |= SMALL_QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    classes = (T.Qwen3VLConfig, T.Qwen3VLProcessor, T.Qwen3VLVideoProcessor)
    return _qwen(classes, text, tower, tie_word_embeddings=True)


def qwen3_5_4b(small: bool) -> tuple[Any, Any]:
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
    }
    text = {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "vocab_size": 248320,
        "rope_parameters": rope | {"mrope_section": [2, 1, 1] if small else [11, 11, 10]},
    }
    tower = {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "out_hidden_size": 2560,
        "patch_size": 16,
        "num_position_embeddings": 2304,
    }
    if small:
        text |= SMALL_TEXT | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        tower |= SMALL_QWEN_TOWER | {"num_position_embeddings": 16}
    classes = (T.Qwen3_5Config, T.Qwen3VLProcessor, T.Qwen3VLVideoProcessor)
    return _qwen(classes, text, tower, tie_word_embeddings=True)


def gemma_4_e2b(small: bool) -> tuple[Any, Any]:
    """With the sizes that transformers gives by default, E2B's shared keys, and no audio tower."""
    text: dict[str, Any] = {"final_logit_softcapping": 30.0, "num_kv_shared_layers": 12}
    tower: dict[str, Any] = {}
    if small:
        text |= SMALL_TEXT | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24}
        text |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        text |= {
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 512,
        }
        tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
        tower |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    marks = {
        "image": "<|image|>",
        "video": "<|video|>",
        "audio": "<|audio|>",
        "boi": "<|image>",
        "eoi": "<image|>",
    }
    marks |= {"boa": "<|audio>", "eoa": "<audio|>"}
    tokenizer = _tokenizer("<|turn>", "<turn|>", **{f"{name}_token": mark for name, mark in marks.items()})
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(marks[name])
        for name in ("image", "video", "audio")
    }
    config = T.Gemma4Config(
        text_config=text | _ids(tokenizer), vision_config=tower or T.Gemma4VisionConfig(), **ids
    )
    images = T.Gemma4ImageProcessor(max_soft_tokens=70 if small else 280)
    template = _template("{{ bos_token }}", "<|turn>", "<turn|>", "model", "<|image|>")
    parts = (T.Gemma4AudioFeatureExtractor(), images, tokenizer, T.Gemma4VideoProcessor())
    return config, T.Gemma4Processor(*parts, chat_template=template)


def gemma_3_4b(small: bool) -> tuple[Any, Any]:
    text: dict[str, Any] = {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "sliding_window": 1024,
    }
    tower = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    }
    if small:
        text |= SMALL_TEXT | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 24}
        text["layer_types"] = ["sliding_attention", "full_attention"]
        tower |= {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        tower["image_size"] = 112
    tokens = 16 if small else 256
    marks = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    tokenizer = _tokenizer("<start_of_turn>", "<end_of_turn>", **marks)
    config = T.Gemma3Config(
        text_config=text | _ids(tokenizer),
        vision_config=tower,
        mm_tokens_per_image=tokens,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    images = T.Gemma3ImageProcessor(size=dict.fromkeys(("height", "width"), tower["image_size"]))
    template = _template("{{ bos_token }}", "<start_of_turn>", "<end_of_turn>", "model", "<start_of_image>")
    return config, T.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=tokens)


BUILDERS: dict[str, Callable[[bool], tuple[Any, Any]]] = {
    "qwen2.5-vl-7b": qwen2_5_vl_7b,
    "qwen3-vl-2b": qwen3_vl_2b,
    "gemma-3-4b": gemma_3_4b,
    "qwen3.5-4b": qwen3_5_4b,
    "gemma-4-e2b": gemma_4_e2b,
}


def save_model(name: str, small: bool, device: str, folder: Path) -> None:
    """The weights are drawn on `device`: a CPU would take minutes over 8 billion."""
    config, processor = BUILDERS[name](small)
    torch.manual_seed(0)
    with torch.device(device):
        model = T.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for path, weight in model.named_parameters():
        if "mm_input_projection" in path:  # it starts at zero, and Gemma would ignore its pictures
            weight.data.normal_(std=len(weight) ** -0.5)
    for attention in model.modules():
        # Gemma 4 learns the scale of its scores. Left at 1, rounding alone moves its gradient by a quarter.
        if hasattr(attention, "q_norm") and attention.scaling == 1:
            attention.q_norm.weight.data.fill_(attention.head_dim**-0.5)
    model.save_pretrained(folder, max_shard_size="5GB")
    processor.save_pretrained(folder)
