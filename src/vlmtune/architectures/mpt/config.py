from dataclasses import field
from typing import Any

from vlmtune.architectures.checkpoint_config import (
    CheckpointConfig,
    refuse_other_values,
    require_probability,
    unsupported,
)
from vlmtune.findings import InputError

_ATTENTION_DEFAULTS: dict[str, Any] = {
    "attn_type": "multihead_attention",
    "kv_n_heads": None,
    "attn_pdrop": 0.0,
    "attn_impl": "torch",
    "clip_qkv": None,
    "qk_ln": False,
    "softmax_scale": None,
    "prefix_lm": False,
    "attn_uses_sequence_id": False,
    "alibi": False,
    "alibi_bias_max": 8,
    "rope": False,
    "rope_theta": 10000,
    "rope_impl": "dail",
    "rope_dail_config": {"type": "original", "pos_idx_in_fp32": True, "xpos_scale_base": 512},
    "rope_hf_config": {"type": "no_scaling", "factor": 1.0},
}
# Options of later llm-foundry releases, with the values at which they do nothing.
_LATER_OPTIONS: dict[str, tuple[Any, ...]] = {
    "qk_gn": (False,),
    "fused_qkv": (True,),
    "sliding_window_size": (-1, None),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "nope": (False,),
    "attn_temperature_tuning": (None, {"floor_scale": 8192, "attn_scale": 0.0}),
    "kv_dim": (None,),
    "reuse_kv_layer_idx": (None,),
    "norm_eps": (1e-5,),
    "block_overrides": (None,),
}


def _attention_option(name: str) -> Any:
    """Reach a key of `attn_config` by its bare name, as an override does."""

    def assign(config: "MPTConfig", value: Any) -> None:
        config.attn_config = {**config.attn_config, name: value}

    return property(lambda config: config.attention[name], assign)


class MPTConfig(CheckpointConfig):
    model_type = "mpt"
    attribute_map = {
        "hidden_size": "d_model",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "max_position_embeddings": "max_seq_len",
    }

    d_model: int = 2048
    n_heads: int = 16
    n_layers: int = 24
    expansion_ratio: float = 4
    max_seq_len: int = 2048
    vocab_size: int = 50368
    resid_pdrop: float = 0.0
    emb_pdrop: float = 0.0
    learned_pos_emb: bool = True
    no_bias: bool = False
    norm_type: str = "low_precision_layernorm"
    logit_scale: float | str | None = None
    embedding_fraction: float = 1.0
    tie_word_embeddings: bool = True
    use_cache: bool = False
    attn_config: dict[str, Any] = field(default_factory=dict)

    attn_pdrop = _attention_option("attn_pdrop")
    prefix_lm = _attention_option("prefix_lm")

    def __post_init__(self, **kwargs: Any) -> None:
        # Only keys that every release knows are filled in: the original code fails at one newer than itself.
        oldest = {key: _ATTENTION_DEFAULTS[key] for key in ("attn_pdrop", "prefix_lm", "alibi")}
        self.attn_config = {**oldest, **self.attn_config}
        super().__post_init__(**kwargs)

    @property
    def attention(self) -> dict[str, Any]:
        """`attn_config` with every default filled in."""
        options = {**_ATTENTION_DEFAULTS, **self.attn_config}
        for name in ("rope_dail_config", "rope_hf_config"):
            options[name] = {**_ATTENTION_DEFAULTS[name], **options[name]}
        return options

    @property
    def num_key_value_heads(self) -> int:
        heads = {"multihead_attention": self.n_heads, "multiquery_attention": 1}
        return heads.get(self.attention["attn_type"], self.attention["kv_n_heads"])

    @property
    def learns_positions(self) -> bool:
        return self.learned_pos_emb and not (self.attention["alibi"] or self.attention["rope"])

    @property
    def logit_multiplier(self) -> float:
        if self.logit_scale == "inv_sqrt_d_model":
            return self.d_model**-0.5
        return 1.0 if self.logit_scale is None else float(self.logit_scale)

    def refuse_unsupported(self) -> None:
        later = {
            **_LATER_OPTIONS,
            "head_dim": (None, self.d_model // self.n_heads),
            "attention_bias": (None, not self.no_bias),
        }
        norms = ("layernorm", "low_precision_layernorm", "rmsnorm", "low_precision_rmsnorm")
        refuse_other_values(vars(self), {**later, "norm_type": norms})
        if not isinstance(self.logit_scale, int | float):
            refuse_other_values(vars(self), {"logit_scale": (None, "inv_sqrt_d_model")})
        feed_forward = {
            "ffn_type": ("mptmlp",),
            "ffn_act_fn": (None, {"name": "gelu"}, {"name": "gelu", "approximate": "none"}),
            "ffn_hidden_size": (None, int(self.d_model * self.expansion_ratio)),
        }
        refuse_other_values(getattr(self, "ffn_config", None) or {}, feed_forward, "ffn_config.")
        self._refuse_unsupported_attention(later)
        for name in ("attn_pdrop", "resid_pdrop", "emb_pdrop"):
            require_probability(name, getattr(self, name))

    def _refuse_unsupported_attention(self, later: dict[str, tuple[Any, ...]]) -> None:
        options = self.attention
        if unknown := sorted(options.keys() - _ATTENTION_DEFAULTS.keys() - later.keys()):
            raise InputError(*(unsupported(f"attn_config.{key}", options[key], "absent") for key in unknown))
        kinds = ("multihead_attention", "multiquery_attention", "grouped_query_attention")
        supported = {**later, "attn_type": kinds, "rope_impl": ("dail", "hf")}
        if options["attn_type"] == "grouped_query_attention":
            supported["kv_n_heads"] = tuple(n for n in range(1, self.n_heads + 1) if self.n_heads % n == 0)
        refuse_other_values(options, supported, "attn_config.")
        for name, types in (
            ("rope_dail_config", ("original", "xpos")),
            ("rope_hf_config", ("no_scaling", "linear", "dynamic")),
        ):
            refuse_other_values(options[name], {"type": types}, f"attn_config.{name}.")
