from typing import Any, Self

import torch
from tokenizers import Regex, pre_tokenizers
from transformers import BaseVideoProcessor, BatchFeature
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, PILImageResampling

from vlmtune.architectures.checkpoint_processor import PARTS_MACRO, CheckpointProcessor, place_tokens
from vlmtune.architectures.mplug_owl.config import MplugOwlConfig
from vlmtune.architectures.vision import SquareImageProcessor

_TEMPLATE = PARTS_MACRO + (
    r"{{ bos_token or '' }}"
    r"{% if messages[0].role != 'system' %}"
    r"The following is a conversation between a curious human and AI assistant. "
    r"The assistant gives helpful, detailed, and polite answers to the user's questions."
    r"{% endif %}"
    r"{% for message in messages %}"
    r"{{ '\nAI: ' if message.role == 'assistant' }}"
    r"{% call(part) parts(message.content) %}"
    r"{% if part.type != 'text' %}{{ '\nHuman: <|' + part.type + '_slot|>' }}"
    r"{% elif message.role != 'user' %}{{ part.text }}"
    r"{% elif part.text | trim %}{{ '\nHuman: ' + part.text | trim }}{% endif %}"
    r"{% endcall %}"
    r"{{ eos_token if message.role == 'assistant' }}"
    r"{% endfor %}"
    r"{% if add_generation_prompt %}{{ '\nAI: ' }}{% endif %}"
)
_SPEAKERS = r"AI:[ ▁]|\nHuman:[ ▁]"


def frame_indices(total: int, count: int) -> list[int]:
    """The original's choice of `count` frames among `total`: the middle of each equal stretch."""
    gap = (total - 1) / count
    return [int(gap / 2) + round(gap * index) for index in range(count)]


def _encode_pieces_apart(tokenizer: Any) -> None:
    """The original trains on speaker marks and the text between them, each tokenised as if it stood alone."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or "Human:" in repr(backend.pre_tokenizer):
        return
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        backend.pre_tokenizer.prepend_scheme = "always"
    own = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_SPEAKERS), "isolated"), *own]
    )


class MplugOwlVideoProcessor(BaseVideoProcessor):
    """Lays all clips' frames end to end, so that clips of different lengths share a batch."""

    model_input_names = ["pixel_values_videos", "frame_counts"]
    size = {"height": 224, "width": 224}
    resample = PILImageResampling.BICUBIC
    image_mean = OPENAI_CLIP_MEAN
    image_std = OPENAI_CLIP_STD
    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    do_sample_frames = False
    num_frames = 4

    def sample_frames(self, metadata: Any, num_frames: int | None = None, **kwargs: Any) -> list[int]:
        return frame_indices(metadata.total_num_frames, num_frames or self.num_frames)

    def _preprocess(
        self, videos: list[Any], return_tensors: str | None = None, **kwargs: Any
    ) -> BatchFeature:
        clips = super()._preprocess(videos, return_tensors=None, **kwargs)["pixel_values_videos"]
        outputs = {"pixel_values_videos": torch.cat(clips), "frame_counts": [len(clip) for clip in clips]}
        return BatchFeature(outputs, tensor_type=return_tensors)


class MplugOwlProcessor(CheckpointProcessor):
    config_class = MplugOwlConfig
    media_processors = {"image_processor": SquareImageProcessor, "video_processor": MplugOwlVideoProcessor}
    image_token = "<|image_slot|>"
    video_token = "<|video_slot|>"

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        video_processor: Any,
        chat_template: str | None = None,
        tokens_per_medium: int = 65,
    ) -> None:
        _encode_pieces_apart(tokenizer)
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        self.video_token_id = tokenizer.convert_tokens_to_ids(self.video_token)
        self.tokens_per_medium = tokens_per_medium
        super().__init__(image_processor, tokenizer, video_processor, chat_template=chat_template)

    @classmethod
    def from_checkpoint(
        cls, config: MplugOwlConfig, tokenizer: Any, source: str, hub: dict[str, Any]
    ) -> Self:
        place_tokens(tokenizer, [cls.image_token, cls.video_token], config.image_token_id)
        size = config.vision_config.image_size
        videos = MplugOwlVideoProcessor(size={"height": size, "width": size})
        return cls(SquareImageProcessor(size), tokenizer, videos, _TEMPLATE, config.num_query_tokens + 1)

    def replace_image_token(self, image_inputs: dict[str, Any], image_idx: int, **kwargs: Any) -> str:
        return self.image_token * self.tokens_per_medium

    def replace_video_token(self, video_inputs: dict[str, Any], video_idx: int, **kwargs: Any) -> str:
        return self.video_token * self.tokens_per_medium
