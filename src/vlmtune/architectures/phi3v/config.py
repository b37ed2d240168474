from dataclasses import field
from typing import Any

from transformers import CLIPVisionConfig, Phi3Config
from transformers.configuration_utils import SubConfigSpec

from vlmtune.architectures.checkpoint_config import CheckpointConfig, refuse_other_values

# The original has no `vision_config`: its code spells out CLIP ViT-L/14-336.
_PUBLISHED_TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
    "attention_dropout": 0.0,
}
_PUBLISHED_EMBEDDING = {
    "embedding_cls": "image",
    "projection_cls": "mlp",
    "use_hd_transform": True,
    "with_learnable_separator": True,
    "hd_transform_order": "sub_glb",
}
_ROPE_KEYS = ("short_factor", "long_factor", "factor", "attention_factor")


class Phi3VConfig(CheckpointConfig, Phi3Config):
    model_type = "phi3_v"
    sub_configs_defaults = {"vision_config": SubConfigSpec(CLIPVisionConfig, init_kwargs=_PUBLISHED_TOWER)}

    vision_config: Any = None
    embd_layer: dict[str, Any] = field(default_factory=_PUBLISHED_EMBEDDING.copy)
    img_processor: dict[str, Any] = field(default_factory=lambda: {"name": "clip_vision_model"})

    @property
    def image_token_id(self) -> int:
        """The first id past the vocabulary, which no text can contain and the model cannot generate."""
        return self.vocab_size

    @property
    def tile_side(self) -> int:
        """Image tokens along one side of a tile, each made of 2 x 2 patches."""
        return self.vision_config.image_size // self.vision_config.patch_size // 2

    def convert_rope_params_to_dict(self, **kwargs: Any) -> dict[str, Any]:
        # The native class would take `yarn` for `su`, though the original scales the two differently.
        scaling = kwargs.get("rope_scaling") or {}
        refuse_other_values(scaling, {"type": ("su", "longrope")}, "rope_scaling.")
        return super().convert_rope_params_to_dict(**kwargs)

    def refuse_unsupported(self) -> None:
        supported = {key: (value,) for key, value in _PUBLISHED_EMBEDDING.items()}
        # An absent key means the original's default, which is the variant that was never published.
        embedding = dict.fromkeys(supported) | {"hd_transform_order": "glb_sub"}
        embedding |= self.embd_layer if isinstance(self.embd_layer, dict) else {}
        refuse_other_values(
            embedding, {**supported, "hd_transform_order": ("sub_glb", "glb_sub")}, "embd_layer."
        )
        depth = self.vision_config.num_hidden_layers
        tower = {
            "name": ("clip_vision_model",),
            "type_feature": ("patch",),
            "image_dim_out": (self.vision_config.hidden_size,),
            "layer_idx": tuple(range(-depth - 1, depth + 1)),
        }
        refuse_other_values(self.img_processor, tower, "img_processor.")
        refuse_other_values(vars(self), {"attention_bias": (False,)})

    def to_diff_dict(self) -> dict[str, Any]:
        saved = super().to_diff_dict()
        rope = saved.pop("rope_parameters")
        saved["rope_theta"] = rope["rope_theta"]
        scaling = {"type": rope.get("type", "su"), **{key: rope[key] for key in _ROPE_KEYS if key in rope}}
        saved["rope_scaling"] = scaling if rope["rope_type"] == "longrope" else None
        if rope["partial_rotary_factor"] != 1:
            saved["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if all(getattr(self.vision_config, key) == value for key, value in _PUBLISHED_TOWER.items()):
            del saved["vision_config"]
        return saved
