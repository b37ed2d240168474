from typing import Any

from vlmtune.architectures.checkpoint_config import CheckpointConfig, refuse_other_values, unsupported
from vlmtune.findings import InputError

_TOWER_KEYS = (
    "image_size",
    "patch_size",
    "width",
    "layers",
    "heads",
    "mlp_ratio",
    "output_dim",
    "image_start_id",
)


class QWenConfig(CheckpointConfig):
    model_type = "qwen"

    vocab_size: int = 151936
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    kv_channels: int = 128
    intermediate_size: int = 22016
    layer_norm_epsilon: float = 1e-6
    emb_dropout_prob: float = 0.0
    attn_dropout_prob: float = 0.0
    rotary_emb_base: float = 10000
    seq_length: int = 2048
    max_position_embeddings: int = 8192
    use_dynamic_ntk: bool = True
    use_logn_attn: bool = True
    no_bias: bool = True
    tie_word_embeddings: bool = False
    use_cache: bool = True
    visual: Any = None

    @property
    def image_token_id(self) -> int:
        """`<imgpad>`, which follows `<img>` and `</img>`."""
        return self.visual["image_start_id"] + 2

    @property
    def image_seq_length(self) -> int:
        return self.visual.get("n_queries", 256)

    def refuse_unsupported(self) -> None:
        if not isinstance(self.visual, dict) or not self.visual.keys() >= set(_TOWER_KEYS):
            raise InputError(unsupported("visual", self.visual, f"a table of {', '.join(_TOWER_KEYS)}"))
        supported = {
            "rotary_pct": (1,),
            "scale_attn_weights": (True,),
            "use_cache_quantization": (False,),
            "kv_channels": (self.hidden_size // self.num_attention_heads,),
        }
        refuse_other_values(vars(self), supported)
