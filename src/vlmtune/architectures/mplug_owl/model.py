from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, LlamaForCausalLM
from transformers.modeling_outputs import BaseModelOutputWithPooling, CausalLMOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import can_return_tuple

from vlmtune.architectures.causal_lm import IGNORED_LABEL, CheckpointModel, embed_text, fill_slots
from vlmtune.architectures.mplug_owl.abstractor import MplugOwlAbstractor
from vlmtune.architectures.mplug_owl.config import MplugOwlConfig
from vlmtune.architectures.mplug_owl.tower import MplugOwlTower

_ORIGINAL_IMAGE_ID, _ORIGINAL_VIDEO_ID = -1, -2


class MplugOwlForConditionalGeneration(CheckpointModel, GenerationMixin):
    config: MplugOwlConfig
    base_model_prefix = "mplug_owl"
    input_modalities = ("image", "video", "text")
    _supports_flash_attn = True
    _no_split_modules = ["MplugOwlTower", "MplugOwlAbstractor"]

    def __init__(self, config: MplugOwlConfig) -> None:
        super().__init__(config)
        shape = (1, config.num_query_tokens, config.visual_abstractor_config.hidden_size)
        self.query_tokens = nn.Parameter(torch.zeros(shape))
        self.temporal_query_tokens = nn.Parameter(torch.zeros(shape))
        self.vision_model = MplugOwlTower(config.vision_config)
        self.abstractor = MplugOwlAbstractor(config.visual_abstractor_config, config.text_config.hidden_size)
        self.language_model = LlamaForCausalLM(config.text_config)
        self.post_init()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.language_model.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.language_model.set_output_embeddings(new_embeddings)

    def get_image_features(self, pixel_values: Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        return self._encode(pixel_values[:, None])

    def get_video_features(
        self, pixel_values_videos: Tensor, frame_counts: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """Takes [clips, frames, 3, height, width], or all clips' frames end to end with `frame_counts`."""
        if frame_counts is None:
            return self._encode(pixel_values_videos)
        clips = pixel_values_videos.split(torch.as_tensor(frame_counts).tolist())
        runs = [self._encode(torch.stack(list(alike))) for _, alike in groupby(clips, len)]
        return BaseModelOutputWithPooling(pooler_output=[clip for run in runs for clip in run.pooler_output])

    def _encode(self, clips: Tensor) -> BaseModelOutputWithPooling:
        frames = self.vision_model(clips)
        tokens = self.abstractor(frames, self.query_tokens, self.temporal_query_tokens)
        return BaseModelOutputWithPooling(last_hidden_state=frames, pooler_output=list(tokens))

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        frame_counts: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Also takes the original's `video_pixel_values` [clips, 3, frames, height, width] and loss masks."""
        pixel_values_videos = _take_original_video(kwargs, pixel_values_videos)
        labels = self._take_original_loss_masks(kwargs, labels)
        encoded = dict(mm_encoder_outputs or {})
        if pixel_values is not None:
            encoded["image"] = self.get_image_features(pixel_values)
        if pixel_values_videos is not None:
            encoded["video"] = self.get_video_features(pixel_values_videos, frame_counts)
        if input_ids is not None:
            if inputs_embeds is None:
                vocab_size = self.config.text_config.vocab_size
                inputs_embeds = embed_text(self.get_input_embeddings(), input_ids, vocab_size)
            videos = (input_ids == _ORIGINAL_VIDEO_ID) | (input_ids == self.config.video_token_id)
            images = ((input_ids <= _ORIGINAL_IMAGE_ID) | (input_ids >= self.config.image_token_id)) & ~videos
            inputs_embeds = fill_slots(inputs_embeds, images, encoded.get("image"), "image")
            inputs_embeds = fill_slots(inputs_embeds, videos, encoded.get("video"), "video")
        elif any(medium is not None for medium in encoded.values()):
            raise ValueError("Images and videos need input_ids, which say where they stand.")
        return self.language_model(
            inputs_embeds=inputs_embeds,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            **kwargs,
        )

    def _take_original_loss_masks(self, arguments: dict[str, Any], labels: Tensor | None) -> Tensor | None:
        """The original's masks leave out the first token, which nothing predicts."""
        # Its counts of media say nothing that the placeholders do not.
        for name in ("num_images", "num_videos"):
            arguments.pop(name, None)
        masks = [arguments.pop(name, None) for name in ("non_padding_mask", "non_media_mask", "prompt_mask")]
        if labels is None:
            return None
        ignored = (labels < 0) | (labels >= self.config.image_token_id)
        for mask in masks:
            if mask is not None:
                ignored[:, -mask.shape[1] :] |= mask == 0
        return labels.masked_fill(ignored, IGNORED_LABEL)

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if (videos := _take_original_video(kwargs, None)) is not None:
            kwargs["pixel_values_videos"] = videos
        # `generate` would take an explicit None for pixels to encode.
        given = {name: value for name, value in kwargs.items() if value is not None or "pixel" not in name}
        return super().generate(inputs, *args, **given)

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """The original stores its rotary frequencies in every layer."""
        if (self.generation_config.pad_token_id or 0) < 0:
            # Early conversions of LLaMA say -1 for none, which transformers now refuses to save.
            self.generation_config.pad_token_id = None
        given = kwargs.pop("state_dict", None)
        tensors = dict(self.state_dict() if given is None else given)
        decoder = self.language_model.model
        for index in range(len(decoder.layers)):
            name = f"language_model.model.layers.{index}.self_attn.rotary_emb.inv_freq"
            tensors[name] = decoder.rotary_emb.original_inv_freq.clone()
        super().save_pretrained(save_directory, *args, state_dict=tensors, **kwargs)


def _take_original_video(arguments: dict[str, Any], default: Tensor | None) -> Tensor | None:
    videos = arguments.pop("video_pixel_values", None)
    return default if videos is None else videos.transpose(1, 2)
