"""TubeDETR (Yang et al., CVPR 2022): a video and a sentence to a stretch of time and a box in each frame.

Tensors have the names that the original's checkpoints give them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d
from transformers import AutoModel, PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from vlmtune.architectures.tubedetr.backbone import ResNet, build_resnet, feature_channels
from vlmtune.architectures.tubedetr.config import TubeDetrConfig
from vlmtune.architectures.tubedetr.layers import (
    DecoderLayer,
    EncoderLayer,
    Head,
    TextResizer,
    ZeroLinear,
    image_positions,
    sine_code,
)


@dataclass
class TubeDetrOutput(ModelOutput):
    """The first three fields have an entry for each decoder layer, and the last entry is the prediction."""

    boxes: Tensor  # [layers, clips, time, 4]: centre x, centre y, width, height, as shares of the frame
    start_end_logits: Tensor = None  # type: ignore[assignment]  # [layers, clips, time, 2]
    time_attention: Tensor = None  # type: ignore[assignment]  # [layers, clips, time, time], mean of the heads
    frame_mask: Tensor = None  # type: ignore[assignment]  # [clips, time]: true until a clip ends
    memory: Tensor = None  # type: ignore[assignment]  # [real frames, image then text tokens, width]


def _stack(layers: list[nn.Module], **others: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict({"layers": nn.ModuleList(layers), **others})


class TubeDetrModel(PreTrainedModel):
    config: TubeDetrConfig
    config_class = TubeDetrConfig
    main_input_name = "videos"
    _supports_sdpa = True
    _no_split_modules = ["EncoderLayer", "DecoderLayer"]
    # Tables that are computed here, and a pooler that nothing reads.
    _keys_to_ignore_on_load_unexpected = [r"time_embed\.te$", r"position_ids$", r"text_encoder\.pooler\."]

    def __init__(self, config: TubeDetrConfig) -> None:
        super().__init__(config)
        config.refuse_unsupported()
        width, shape = config.hidden_dim, config.backbone_config or {}
        self.backbone = nn.ModuleList([nn.ModuleDict({"body": build_resnet(shape, config.dilation)})])
        self.input_proj = nn.Conv2d(feature_channels(shape), width, kernel_size=1)
        self.query_embed = nn.Embedding(1, width)

        self.transformer: Any = nn.Module()
        self.transformer.text_encoder = AutoModel.from_config(config.text_config)
        if hasattr(self.text_encoder, "pooler"):
            self.text_encoder.pooler = None
        self.transformer.resizer = TextResizer(config)
        self.transformer.encoder = _stack([EncoderLayer(config) for _ in range(config.enc_layers)])
        self.transformer.decoder = _stack(
            [DecoderLayer(config) for _ in range(config.dec_layers)], norm=nn.LayerNorm(width)
        )
        if config.fast:
            self.transformer.fast_encoder = nn.Linear(width, width)
            self.transformer.fast_residual = ZeroLinear(width, width)

        self.bbox_embed = Head([width, width, width, 4])
        self.sted_embed = Head([width, width, 2], config.head_dropout)
        self.post_init()

    @property
    def resnet(self) -> ResNet:
        return self.get_submodule("backbone.0.body")

    @property
    def text_encoder(self) -> PreTrainedModel:
        return self.transformer.text_encoder

    def get_input_embeddings(self) -> nn.Module:
        return self.text_encoder.get_input_embeddings()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ZeroLinear):
            init.zeros_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, nn.Linear | nn.Conv2d) and module.bias is not None:
            init.xavier_uniform_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, nn.Conv2d):
            init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight)
        elif isinstance(module, FrozenBatchNorm2d):
            for name, buffer in module.named_buffers():
                init.constant_(buffer, float(name in ("weight", "running_var")))
        else:
            super()._init_weights(module)

    def forward(self, videos: Sequence[Tensor], input_ids: Tensor, attention_mask: Tensor) -> TubeDetrOutput:
        """Ground one sentence in each video, a normalised [frames, 3, height, width] of any length and size.

        Frames of unequal size are padded with zeros, which the backbone sees. So a clip gives the same
        result as when it is alone only if it is as large as the others; its length never matters.
        """
        frames, real_pixels = _pad_frames(videos)
        lengths = torch.tensor([len(video) for video in videos], device=frames.device)
        frame_mask = torch.arange(max(map(len, videos)), device=frames.device) < lengths[:, None]
        clip_of_frame, time_of_frame = frame_mask.nonzero(as_tuple=True)
        is_slow = time_of_frame % self.config.stride == 0
        frames = frames.to(self.input_proj.weight.dtype)

        features = self.resnet(frames[is_slow])
        image = self.input_proj(features).flatten(2).transpose(1, 2)
        words = self.text_encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        text = self.transformer.resizer(words)

        real_cells = F.interpolate(real_pixels[:, None].float(), size=features.shape[-2:])[:, 0].bool()
        positions = image_positions(real_cells, self.config.hidden_dim).to(image.dtype)
        positions = F.pad(positions, (0, 0, 0, text.shape[1]))[clip_of_frame]
        padding = ~torch.cat([real_cells.flatten(1), attention_mask.bool()], dim=1)[clip_of_frame]

        memory = torch.cat([image, text[clip_of_frame[is_slow]]], dim=1)
        slow_positions, slow_padding = positions[is_slow], padding[is_slow]
        for layer in self.transformer.encoder["layers"]:
            memory = layer(memory, slow_positions, slow_padding)
        # Every frame takes the result of the last slow frame at or before it.
        memory = memory.index_select(0, is_slow.cumsum(0) - 1)
        if self.config.fast:
            memory = self._add_fast_branch(memory, frames, is_slow, features)

        states, time_attention = self._decode(memory, positions, padding, frame_mask)
        return TubeDetrOutput(
            boxes=self.bbox_embed(states).float().sigmoid(),
            start_end_logits=self.sted_embed(states).float(),
            time_attention=time_attention.float(),
            frame_mask=frame_mask,
            memory=memory,
        )

    def _add_fast_branch(
        self, memory: Tensor, frames: Tensor, is_slow: Tensor, slow_features: Tensor
    ) -> Tensor:
        """Correct the image tokens with each frame's own features, which send the backbone no gradient."""
        with torch.no_grad():
            features = slow_features.new_empty(len(frames), *slow_features.shape[1:])
            features[is_slow] = slow_features
            features[~is_slow] = self.resnet(frames[~is_slow])
        fast = self.transformer.fast_encoder(self.input_proj(features).flatten(2).transpose(1, 2))
        image, text = memory.tensor_split([fast.shape[1]], dim=1)
        return torch.cat([image + self.transformer.fast_residual(image + fast), text], dim=1)

    def _decode(
        self, memory: Tensor, positions: Tensor, padding: Tensor, frame_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        queries = self.query_embed(torch.zeros_like(frame_mask, dtype=torch.long))
        if not self.config.no_time_embed:
            times = torch.arange(frame_mask.shape[1], device=memory.device)
            queries = queries + sine_code(times, self.config.hidden_dim).to(queries.dtype)
        keys = memory + positions
        states, layer_states, attentions = torch.zeros_like(queries), [], []
        for layer in self.transformer.decoder["layers"]:
            states, attention = layer(states, queries, frame_mask, keys, memory, padding)
            layer_states.append(states)
            attentions.append(attention)
        return self.transformer.decoder["norm"](torch.stack(layer_states)), torch.stack(attentions)


def _pad_frames(videos: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """All frames as one [frames, 3, height, width], and which pixels of each clip are real."""
    height, width = (max(video.shape[axis] for video in videos) for axis in (2, 3))
    real_pixels = torch.zeros(len(videos), height, width, dtype=torch.bool, device=videos[0].device)
    padded = []
    for clip, video in enumerate(videos):
        real_pixels[clip, : video.shape[2], : video.shape[3]] = True
        padded.append(F.pad(video, (0, width - video.shape[3], 0, height - video.shape[2])))
    return torch.cat(padded), real_pixels
