import json

import pytest
import torch
from safetensors.torch import load_file

from tests.architectures.checkpoints import CASES, PARITY, architecture_of, load, read_config
from vlmtune.architectures.registry import find
from vlmtune.findings import InputError

SIZES = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size"}


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


@pytest.mark.parametrize("name", CASES)
def test_saving_writes_the_original_layout(name, tmp_path):
    model, report = load(PARITY / name, output_loading_info=True)
    assert not any(report.values())
    model.save_pretrained(tmp_path)
    assert_same_tensors(
        load_file(tmp_path / "model.safetensors"), load_file(PARITY / name / "model.safetensors")
    )
    assert_same_tensors(load(tmp_path).state_dict(), model.state_dict())

    original, saved = read_config(PARITY / name), read_config(tmp_path)
    for key in original.keys() - {"transformers_version"}:
        if key in ("text_config", "vision_config", "visual_abstractor_config"):
            sizes = original[key].keys() & SIZES
            assert all(saved[key].get(size) == original[key][size] for size in sizes)
        else:
            assert saved[key] == original[key], key


@pytest.mark.parametrize("name", ["mpt/alibi-prefix", "phi3v", "mplug-owl", "qwen-vl"])
def test_sharded_bin_files_load(name, tmp_path):
    tensors = load_file(PARITY / name / "model.safetensors")
    if name == "phi3v":
        tensors["model.vision_embed_tokens.wte.weight"] = tensors["model.embed_tokens.weight"]
    shards = {key: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, key in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({key: tensors[key] for key in tensors if shards[key] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (tmp_path / "config.json").write_text((PARITY / name / "config.json").read_text())
    model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_tensors(model.state_dict(), load(PARITY / name).state_dict())


def test_phi3v_config_without_a_tower_means_clip_large():
    published = read_config(PARITY / "phi3v")
    del published["vision_config"]
    published["img_processor"]["image_dim_out"] = 1024
    config = find("phi3_v").config_class.from_dict(published)
    assert (config.vision_config.num_hidden_layers, config.tile_side) == (24, 12)
    assert "vision_config" not in config.to_diff_dict()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mpt/rope-gqa", "attn_config.qk_gn", True),
        ("mpt/rope-gqa", "attn_config.sliding_window_size", 128),
        ("mpt/rope-gqa", "attn_config.fused_qkv", False),
        ("mpt/rope-gqa", "attn_config.kv_n_heads", 4),
        ("mpt/rope-gqa", "attn_config.attn_pdrop", 1.5),
        ("mpt/rope-gqa", "attn_config.from_the_future", 1),
        ("mpt/rope-gqa", "attn_config.rope_hf_config.type", "llama3"),
        ("mpt/rope-gqa", "ffn_config.ffn_type", "mptglu"),
        ("mpt/rope-gqa", "final_logit_softcapping", 30.0),
        ("mpt/rope-gqa", "norm_eps", 1e-6),
        ("mpt/rope-gqa", "logit_scale", "half"),
        ("phi3v", "embd_layer.use_hd_transform", False),
        ("phi3v", "img_processor.type_feature", "cls_patch"),
        ("phi3v", "rope_scaling.type", "yarn"),
        ("mplug-owl", "text_config.model_type", "bloom"),
        ("qwen-vl", "rotary_pct", 0.5),
        ("qwen-vl", "visual", None),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(name, key, value):
    config = section = read_config(PARITY / name)
    *path, last = key.split(".")
    for step in path:
        section = section[step]
    section[last] = value
    with pytest.raises(InputError, match=last):
        architecture_of(PARITY / name).config_class.from_dict(config)


def test_an_override_is_checked_like_the_file():
    assert load(PARITY / "mpt/rope-gqa", attn_pdrop=0.25).config.attn_config["attn_pdrop"] == 0.25
    with pytest.raises(InputError, match="norm_type"):
        load(PARITY / "mpt/rope-gqa", norm_type="batchnorm")


def test_other_model_types_are_left_to_transformers():
    assert find("llava") is None
