from typing import Any

from transformers import LlamaConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from vlmtune.architectures.checkpoint_config import CheckpointConfig, refuse_other_values


class MplugOwlVisionConfig(PreTrainedConfig):
    model_type = "mplug_owl_vision_model"

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 14
    layer_norm_eps: float = 1e-6
    attention_dropout: float = 0.0


class MplugOwlAbstractorConfig(PreTrainedConfig):
    model_type = "mplug_owl_visual_abstract"

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 6
    num_attention_heads: int = 16
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-6
    encoder_hidden_size: int = 1024


class MplugOwlConfig(CheckpointConfig):
    model_type = "mplug-owl"
    sub_configs_defaults = {
        "vision_config": SubConfigSpec(MplugOwlVisionConfig),
        "visual_abstractor_config": SubConfigSpec(MplugOwlAbstractorConfig),
        "text_config": SubConfigSpec(LlamaConfig),
    }

    vision_config: Any = None
    visual_abstractor_config: Any = None
    text_config: Any = None
    num_query_tokens: int = 64
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        text = self.text_config
        text = text if isinstance(text, dict) else {"model_type": getattr(text, "model_type", "llama")}
        refuse_other_values(text, {"model_type": ("llama",)}, "text_config.")
        super().__post_init__(**kwargs)

    @property
    def image_token_id(self) -> int:
        """The first id past the vocabulary, which no text can contain and the model cannot generate."""
        return self.text_config.vocab_size

    @property
    def video_token_id(self) -> int:
        return self.image_token_id + 1
