"""Tiny builders of the newer families. Each gives a config, a processor and a chat template."""

import transformers as T

from tests.families import templates
from tests.families.pieces import CHATML, SQUARE, text_config, tokenizer, vision_config

AREA = {"size": {"shortest_edge": 56 * 56, "longest_edge": 256 * 256}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    **{f"linear_{kind}_head_dim": 8 for kind in ("key", "value")},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# With few heads many keys would score zero, and stock transformers breaks such ties by the length of the row.
INDEXER = {"hc_lowrank": 8, "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 32}


def _words(specials=CHATML, adds_bos=False, **marks):
    """A tokenizer that splits as today's do, and the ids of its marks under the names that configs use."""
    named = {f"{name}_token": token for name, token in marks.items()}
    words = tokenizer(specials, adds_bos, joins_newlines=True, **named)
    words.add_tokens(["<think>", "</think>"])
    return words, {f"{name}_id": words.convert_tokens_to_ids(token) for name, token in named.items()}


def _mrope(*section, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(section)}
    return {"head_dim": 16, "rope_parameters": rope | more}


def _tower(**changes):
    return {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 32,
        "out_hidden_size": 64,
        "num_heads": 2,
    } | changes


def qwen(name):
    marks = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    words, ids = _words(image="<|image_pad|>", video="<|video_pad|>", **marks)
    tower = _tower(num_position_embeddings=16)
    if name == "qwen3_vl_moe":
        text = _mrope(4, 2, 2, mrope_interleaved=True) | EXPERTS
        tower["deepstack_visual_indexes"] = [0]
    else:
        text = _mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5) | DELTA_NET
        text |= EXPERTS | {"shared_expert_intermediate_size": 16} if name.endswith("moe") else {}
        text |= INDEXER if name == "qwen4" else {}
    config = T.AutoConfig.for_model(name, text_config=text_config(words, **text), vision_config=tower, **ids)
    images = T.Qwen2VLImageProcessor(**AREA, patch_size=16)
    template = templates.ALWAYS_THINKS if name == "qwen3_vl_moe" else templates.QWEN3_5
    return config, T.Qwen3VLProcessor(images, words, T.Qwen3VLVideoProcessor(**AREA)), template


def gemma4(name):
    """`gemma4` is built as E2B is, `gemma4_moe` as 26B, and `gemma4_unified` as 12B."""
    marks = {"image": "<|image|>", "video": "<|video|>", "boi": "<|image>", "eoi": "<image|>"}
    marks |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
    words, ids = _words(["<|turn>", "<turn|>", "<|channel>", "<channel|>"], **marks)
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    depth = 8 if name == "gemma4" else 2
    text = text_config(words, num_hidden_layers=depth, head_dim=16, global_head_dim=32, sliding_window=48)
    text |= {
        "layer_types": ["sliding_attention", "full_attention"] * (depth // 2),
        "final_logit_softcapping": 3.0,
    }
    sizes = {"max_soft_tokens": 70, "patch_size": 2}
    if name != "gemma4":
        text |= {
            "use_bidirectional_attention": "vision",
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
    if name == "gemma4_unified":
        tower = {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
        config = T.Gemma4UnifiedConfig(
            text_config=text, vision_config=tower, audio_config={"audio_embed_dim": 8}, **ids
        )
        images, videos = T.Gemma4UnifiedImageProcessor(**sizes), T.Gemma4UnifiedVideoProcessor(**sizes)
        return (
            config,
            T.Gemma4UnifiedProcessor(T.Gemma4UnifiedAudioFeatureExtractor(), images, words, videos),
            templates.GEMMA4,
        )
    text |= {"vocab_size_per_layer_input": len(words), "hidden_size_per_layer_input": 0}
    audio = None
    if name == "gemma4":
        text |= {"hidden_size_per_layer_input": 4, "num_kv_shared_layers": 4}
        audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    else:
        text |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
    tower |= {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
    config = T.Gemma4Config(text_config=text, vision_config=tower, audio_config=audio, **ids)
    images, videos = T.Gemma4ImageProcessor(**sizes), T.Gemma4VideoProcessor(**sizes)
    return config, T.Gemma4Processor(T.Gemma4AudioFeatureExtractor(), images, words, videos), templates.GEMMA4


def glm(name):
    marks = {kind: f"<|{kind}|>" for kind in ("image", "video")}
    marks |= {f"{kind}_start": f"<|begin_of_{kind}|>" for kind in ("image", "video")}
    marks |= {f"{kind}_end": f"<|end_of_{kind}|>" for kind in ("image", "video")}
    words, ids = _words(["<|system|>", "<|user|>", "<|assistant|>"], **marks)
    text = _mrope(2, 3, 3) if name == "glm_ocr" else _mrope(2, 1, 1, partial_rotary_factor=0.5)
    if name == "glm4v_moe":
        text |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = T.AutoConfig.for_model(
        name, text_config=text_config(words, **text), vision_config=_tower(image_size=56), **ids
    )
    if name == "glm4v":
        return (
            config,
            T.Glm4vProcessor(T.Glm4vImageProcessor(**AREA), words, T.Glm4vVideoProcessor(**AREA)),
            templates.GLM,
        )
    return (
        config,
        T.Glm46VProcessor(T.Glm46VImageProcessor(**AREA), words, T.Glm46VVideoProcessor(**AREA)),
        templates.GLM,
    )


def pixtral(name):
    words, ids = _words(["[INST]", "[/INST]", "[IMG_BREAK]", "[IMG_END]"], True, image="[IMG]")
    config = T.LlavaConfig(
        text_config=text_config(words, model_type="mistral", sliding_window=None),
        vision_config=vision_config(model_type="pixtral", image_size=112, patch_size=14, head_dim=16),
        image_token_index=ids["image_token_id"],
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    images = T.PixtralImageProcessor(size={"longest_edge": 112}, patch_size={"height": 14, "width": 14})
    return config, T.PixtralProcessor(images, words, patch_size=14), templates.PIXTRAL


def paddleocr_vl(name):
    marks = {"vision_start": "<|IMAGE_START|>", "vision_end": "<|IMAGE_END|>"}
    words, ids = _words([], image="<|IMAGE_PLACEHOLDER|>", video="<|video_pad|>", **marks)
    text, tower = text_config(words, **_mrope(2, 3, 3)), vision_config(image_size=56, patch_size=14)
    config = T.PaddleOCRVLConfig(text_config=text, vision_config=tower, **ids)
    return config, T.PaddleOCRVLProcessor(T.PaddleOCRVLImageProcessor(**AREA), words), templates.PADDLE


def llama4(name):
    tiles = ["<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>"]
    words, ids = _words(
        [*CHATML, *tiles], True, boi="<|image_start|>", eoi="<|image_end|>", image="<|patch|>"
    )
    text = text_config(
        words, head_dim=16, intermediate_size_mlp=64, num_local_experts=2, attention_chunk_size=32
    )
    text["no_rope_layer_interval"] = 2  # the layer without positions is the one that sees beyond its chunk
    tower = vision_config(
        intermediate_size=128, vision_output_dim=32, projector_input_dim=32, projector_output_dim=32
    )
    indexes = {key.replace("_id", "_index"): value for key, value in ids.items()}
    config = T.Llama4Config(text_config=text, vision_config=tower, **indexes)
    processor = T.Llama4Processor(T.Llama4ImageProcessor(**SQUARE, max_patches=4), words, patch_size=7)
    return config, processor, templates.in_place("<|image|>")


def molmo2(name):
    marks = {
        "image_start": "<im_start>",
        "image_end": "<im_end>",
        "low_res_image_start": "<low_res_im_start>",
    }
    marks |= {"frame_start": "<frame_start>", "frame_end": "<frame_end>"}
    words, ids = _words([*CHATML, "<im_patch>", "<im_col>", "<im_low>", "<|image|>", "<|video|>"], **marks)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    widths = {"hidden_size": 32, "intermediate_size": 32, "text_hidden_size": 64}
    config = T.Molmo2Config(
        text_config=text_config(words, head_dim=16, additional_vocab_size=8),
        vision_config=vision_config(image_size=[56, 56], patch_size=14, **heads),
        adapter_config=heads | widths | {"vision_feature_layer": [2, 1]},
        image_patch_id=words.convert_tokens_to_ids("<im_patch>"),
        **ids,
    )
    size = {"size": {"height": 56, "width": 56}}
    images = T.Molmo2ImageProcessor(**size, max_crops=4, overlap_margins=[1, 1])
    return (
        config,
        T.Molmo2Processor(images, T.Molmo2VideoProcessor(**size), words),
        templates.in_place("<|image|>", "<|video|>"),
    )


def minicpm(name):
    marks = {f"{kind}_start": f"<|{kind}>" for kind in ("image", "slice", "image_id")}
    marks |= {f"{kind}_end": f"<{kind}|>" for kind in ("image", "slice", "image_id")}
    words, ids = _words(image="<|image_pad|>", video="<|video_pad|>", **marks)
    rope = _mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5)
    config = T.MiniCPMV4_6Config(
        text_config=text_config(words, model_type="qwen3_5_text", **rope, **DELTA_NET),
        vision_config=vision_config(image_size=56, patch_size=14),
        insert_layer_id=1,
        **{key: ids[key] for key in ("image_token_id", "video_token_id")},
    )
    sizes = {"scale_resolution": 56, "max_slice_nums": 4}
    processor = T.MiniCPMV4_6Processor(
        T.MiniCPMV4_6ImageProcessor(**sizes), T.MiniCPMV4_6VideoProcessor(**sizes), words
    )
    return config, processor, templates.in_place("<|image_pad|>", "<|video_pad|>")


def hunyuan_vl(name):
    words, ids = _words(image="<|img|>", image_start="<|img_start|>", image_end="<|img_end|>")
    tower = vision_config(
        patch_size=16, out_hidden_size=64, text_hidden_size=64, max_image_size=256, min_image_size=32
    )
    del tower["image_size"]
    config = T.HunYuanVLConfig(
        text_config=text_config(words, **_mrope(2, 2, 2, 2)),
        vision_config=tower,
        image_token_id=ids["image_token_id"],
        im_start_id=ids["image_start_token_id"],
        im_end_id=ids["image_end_token_id"],
    )
    processor = T.HunYuanVLProcessor(T.HunYuanVLImageProcessor(**AREA), words)
    return config, processor, templates.in_place("<|img_start|><|img|><|img_end|>")


def paligemma(name):
    words, ids = _words([], image="<image>")
    images = T.SiglipImageProcessor(**SQUARE)
    images.image_seq_length = 16
    processor = T.PaliGemmaProcessor(images, words)  # it adds tokens
    config = T.PaliGemmaConfig(
        text_config=text_config(words, model_type="gemma2", head_dim=16, query_pre_attn_scalar=16),
        vision_config=vision_config(model_type="siglip_vision_model", vision_use_head=False),
        image_token_index=ids["image_token_id"],
        projection_dim=64,
        hidden_size=64,
    )
    return config, processor, None


def florence2(name):
    words = tokenizer(["<loc_1>"], adds_bos=True, image_token="<image>")
    text = {"model_type": "bart", "vocab_size": len(words), "d_model": 32, "init_std": 0.2, "dropout": 0.0}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    for side in ("encoder", "decoder"):
        text |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    tower = {"depths": [1] * 4, "embed_dim": [8] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4}
    config = T.Florence2Config(
        text_config=text, vision_config=tower | {"projection_dim": 32}, image_token_id=words.image_token_id
    )
    images = T.CLIPImageProcessor(size={"height": 64, "width": 64}, do_center_crop=False)
    images.image_seq_length = 5
    return config, T.Florence2Processor(images, words), None


def deepseek_ocr2(name):
    words, ids = _words(image="<image>")
    sam = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "output_channels": 16}
    sam |= {"global_attn_indexes": [], "downsample_channels": [16, 32]}
    encoder = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    encoder |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    text = text_config(
        words, num_key_value_heads=4, mlp_layer_types=["dense", "sparse"], n_group=1, topk_group=1
    )
    text |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    tower = {"sam_config": sam, "encoder_config": encoder}
    config = T.DeepseekOcr2Config(text_config=text, vision_config=tower, **ids)
    return (
        config,
        T.DeepseekOcr2Processor(T.DeepseekOcr2ImageProcessor(), words),
        templates.in_place("<image>"),
    )


# Each family's builder, the token that ends its answers, and whether it takes video.
FAMILIES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl_moe"), (qwen, "<|im_end|>", True)),
    **dict.fromkeys(("gemma4", "gemma4_moe", "gemma4_unified"), (gemma4, "<turn|>", True)),
    **dict.fromkeys(("glm4v", "glm4v_moe", "glm_ocr"), (glm, "</s>", True)),
    "pixtral": (pixtral, "</s>", False),
    "paddleocr_vl": (paddleocr_vl, "</s>", False),
    "llama4": (llama4, "<|im_end|>", False),
}
# Its pictures are 1024 pixels wide whatever the model, so it takes one test only.
HEAVY = {"deepseek_ocr2": (deepseek_ocr2, "<|im_end|>", False)}
# These take the plain path.
PLAIN = {
    "qwen4": (qwen, "<|im_end|>", True),
    "molmo2": (molmo2, "<|im_end|>", True),
    "minicpmv4_6": (minicpm, "<|im_end|>", True),
    "hunyuan_vl": (hunyuan_vl, "<|im_end|>", False),
    "paligemma": (paligemma, "</s>", False),
    "florence2": (florence2, "</s>", False),
}
