"""TubeDETR's configuration, under the names of the original's arguments."""

import math
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from vlmtune.findings import Finding, InputError

RESNET_101 = {
    "block": "Bottleneck",
    "layers": [3, 4, 23, 3],
    "planes": [64, 128, 256, 512],
    "stem_channels": 64,
}

# The original's ablations change the network. Each is accepted only at the value of the published model.
FIXED_ARGUMENTS = {
    "fast_mode": "",
    "learn_time_embed": False,
    "no_tsa": False,
    "num_queries": 1,
    "pass_pos_and_query": True,
    "position_embedding": "sine",
    "sted": True,
}
_COUNTS = ("hidden_dim", "nheads", "dim_feedforward", "enc_layers", "dec_layers", "stride")
_RATES = ("dropout", "head_dropout")
_WEIGHTS = ("sigma", "bbox_loss_coef", "giou_loss_coef", "sted_loss_coef", "guided_attn_loss_coef")
_SWITCHES = ("dilation", "train_stem", "fast", "no_time_embed", "aux_loss", "guided_attn")
ARGUMENTS = (*_COUNTS, *_RATES, *_WEIGHTS, *_SWITCHES)


def is_tubedetr(values: dict[str, Any]) -> bool:
    """Whether this is a config of ours, or the original's arguments, which name no model type."""
    return values.get("model_type", "tubedetr" if "sted_loss_coef" in values else None) == "tubedetr"


class TubeDetrConfig(PreTrainedConfig):
    model_type = "tubedetr"
    sub_configs_defaults = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="roberta")}

    text_config: Any = None
    backbone_config: dict[str, Any] | None = None
    dilation: bool = False
    # The stem and first stage of a pretrained ResNet are left as they are.
    train_stem: bool = False
    hidden_dim: int = 256
    nheads: int = 8
    dim_feedforward: int = 2048
    enc_layers: int = 6
    dec_layers: int = 6
    stride: int = 5
    fast: bool = True
    no_time_embed: bool = False
    dropout: float = 0.1
    head_dropout: float = 0.5
    aux_loss: bool = True
    guided_attn: bool = True
    sigma: float = 1.0
    bbox_loss_coef: float = 5.0
    giou_loss_coef: float = 2.0
    sted_loss_coef: float = 10.0
    guided_attn_loss_coef: float = 1.0

    def __post_init__(self, **kwargs: Any) -> None:
        self.backbone_config = RESNET_101 | (self.backbone_config or {})
        super().__post_init__(**kwargs)
        self.refuse_unsupported()

    @property
    def pixels_per_cell(self) -> int:
        """The stem halves a frame twice, and each stage after the first once more."""
        return 2 ** (len((self.backbone_config or {})["layers"]) + 1 - self.dilation)

    def refuse_unsupported(self) -> None:
        for name, value in FIXED_ARGUMENTS.items():
            self._require(name, getattr(self, name, value) == value, repr(value))
        for name in _COUNTS:
            count = getattr(self, name)
            self._require(name, type(count) is int and count > 0, "a whole number above 0")
        for name in (*_RATES, *_WEIGHTS):
            number = getattr(self, name)
            limit = 1 if name in _RATES else math.inf
            self._require(name, type(number) in (int, float) and 0 <= number < limit, f"in [0, {limit})")
        for name in _SWITCHES:
            self._require(name, isinstance(getattr(self, name), bool), "true or false")
        shape = self.backbone_config or {}
        plain = (shape.get("groups", 1), shape.get("width_per_group", 64)) == (1, 64)
        plain &= shape["block"] == "Bottleneck" or (shape["block"] == "BasicBlock" and not self.dilation)
        self._require("backbone_config", plain, "a plain ResNet, of Bottleneck blocks if it is dilated")
        self._require("sigma", self.sigma > 0, "above 0")
        self._require(
            "hidden_dim", self.hidden_dim % math.lcm(4, self.nheads) == 0, "a multiple of 4 and of nheads"
        )

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(
                Finding(
                    "tubedetr-config",
                    f"TubeDETR's {name} is {getattr(self, name)!r}, and must be {wanted}.",
                    "Change it in config_overrides, or start from another checkpoint.",
                )
            )
