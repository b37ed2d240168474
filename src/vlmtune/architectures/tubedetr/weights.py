"""Weights to start from: a pretrained ResNet and text encoder, or a TubeDETR or MDETR checkpoint."""

import argparse
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModel, ResNetModel
from transformers.utils import cached_file

from vlmtune.architectures.tubedetr.config import ARGUMENTS, FIXED_ARGUMENTS
from vlmtune.architectures.tubedetr.model import TubeDetrModel
from vlmtune.findings import Finding, InputError

BACKBONE = "backbone.0.body."
TEXT_ENCODER = "transformer.text_encoder."
# What MDETR, a model of still images, does not have.
_VIDEO_PARTS = ("sted_embed.", "transformer.fast_encoder.", "transformer.fast_residual.")


@dataclass(frozen=True)
class Weights:
    """Tensors under TubeDETR's names, and the config and processor values that go with them."""

    tensors: dict[str, Tensor]
    config: dict[str, Any]
    processor: dict[str, Any]


def read_resnet(name: str) -> Weights:
    """A ResNet in the format of transformers (microsoft/resnet-50) or of timm (timm/resnet50.tv_in1k)."""
    config = json.loads(Path(cached_file(name, "config.json")).read_text(encoding="utf-8"))
    strides_moved = config.get("downsample_in_bottleneck") or config.get("downsample_in_first_stage")
    if config.get("model_type") == "resnet" and not strides_moved:
        state = ResNetModel.from_pretrained(name).state_dict()
        state = {_torchvision_name(key): tensor for key, tensor in state.items()}
    elif re.fullmatch(r"resnet\d+", str(config.get("architecture"))):
        state = load_file(cached_file(name, "model.safetensors"))
    else:
        raise InputError(
            Finding(
                "grounding-backbone",
                f"{name} is not a standard ResNet.",
                "Set grounding_backbone to one, such as microsoft/resnet-50 or timm/resnet18.a1_in1k.",
            )
        )
    tensors = {BACKBONE + key: tensor for key, tensor in state.items()}
    return Weights(tensors, {"backbone_config": _resnet_shape(tensors)}, {})


def read_text_encoder(name: str) -> dict[str, Tensor]:
    state = AutoModel.from_pretrained(name, trust_remote_code=False).state_dict()
    return {TEXT_ENCODER + key: tensor for key, tensor in state.items()}


def read_checkpoint(path: Path, device: str = "cpu") -> Weights:
    """A `.pth` file of the original or of MDETR. No code in it is run, and its EMA weights are preferred.

    On the meta device only the arguments and the shapes are read.
    """
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = torch.load(path, map_location=device, weights_only=True)
    except Exception as error:  # A damaged pickle raises nearly any type.
        reason = "is damaged, or holds objects other than tensors and arguments"
        raise _bad_checkpoint(path, reason) from error
    try:
        tensors = dict(saved.get("model_ema") or saved.get("model") or saved)
        tensors["query_embed.weight"] = tensors["query_embed.weight"][:1]
        shape = {
            "backbone_config": _resnet_shape(tensors),
            "hidden_dim": tensors["input_proj.weight"].shape[0],
            "dim_feedforward": tensors["transformer.encoder.layers.0.linear1.weight"].shape[0],
            "enc_layers": _count(tensors, r"transformer\.encoder\.layers\.(\d+)"),
            "dec_layers": _count(tensors, r"transformer\.decoder\.layers\.(\d+)"),
            "num_queries": 1,
        }
        arguments = saved.get("args") or {}
        arguments = vars(arguments) if isinstance(arguments, argparse.Namespace) else dict(arguments)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise _bad_checkpoint(path, "is not a TubeDETR or MDETR model with a ResNet backbone") from error
    config = {name: arguments[name] for name in (*ARGUMENTS, *FIXED_ARGUMENTS) if name in arguments}
    renamed = {"resolution": "resolution", "fps": "fps", "video_max_len": "max_frames"}
    processor = {ours: arguments[theirs] for theirs, ours in renamed.items() if theirs in arguments}
    return Weights(tensors, config | shape, processor)


def load_weights(model: TubeDetrModel, tensors: Mapping[str, Tensor], source: str) -> None:
    """Fill the backbone and text encoder, and the rest too if `tensors` has any of it.

    Tensors that the model has no use for, such as classifiers, are left out.
    """
    parts = (BACKBONE, TEXT_ENCODER)
    whole = any(not name.startswith(parts) for name in tensors)
    state = model.state_dict()
    for name, wanted in state.items():
        if name not in tensors:
            if name.startswith(parts) or (whole and not name.startswith(_VIDEO_PARTS)):
                raise _bad_checkpoint(source, f"has no tensor {name}")
        elif tensors[name].shape != wanted.shape:
            shapes = f"{list(tensors[name].shape)} where the model has {list(wanted.shape)}"
            raise _bad_checkpoint(source, f"has {name} as {shapes}")
    model.load_state_dict({name: tensors[name] for name in state if name in tensors}, strict=False)


def _bad_checkpoint(source: Path | str, reason: str) -> InputError:
    return InputError(
        Finding(
            "grounding-checkpoint",
            f"{source} {reason}.",
            "Give a whole TubeDETR or MDETR checkpoint, with the grounding_text_encoder that it was trained "
            "with and no config_overrides that change its size.",
        )
    )


def _count(tensors: Mapping[str, Tensor], pattern: str) -> int:
    return len({match[1] for name in tensors if (match := re.match(pattern, name))})


def _resnet_shape(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    stages = range(1, _count(tensors, BACKBONE + r"layer(\d+)") + 1)
    return {
        "block": "Bottleneck" if f"{BACKBONE}layer1.0.conv3.weight" in tensors else "BasicBlock",
        "layers": [_count(tensors, rf"{BACKBONE}layer{stage}\.(\d+)") for stage in stages],
        "planes": [tensors[f"{BACKBONE}layer{stage}.0.conv1.weight"].shape[0] for stage in stages],
        "stem_channels": tensors[f"{BACKBONE}conv1.weight"].shape[0],
    }


def _torchvision_name(name: str) -> str:
    *path, kind, tensor = name.split(".")
    is_conv = kind == "convolution"
    match path:
        case ["encoder", "stages", stage, "layers", block, "shortcut"]:
            return f"layer{int(stage) + 1}.{block}.downsample.{0 if is_conv else 1}.{tensor}"
        case ["encoder", "stages", stage, "layers", block, "layer", index]:
            return f"layer{int(stage) + 1}.{block}.{'conv' if is_conv else 'bn'}{int(index) + 1}.{tensor}"
        case _:
            return f"{'conv1' if is_conv else 'bn1'}.{tensor}"
