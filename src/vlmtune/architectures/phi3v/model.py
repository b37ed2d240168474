from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, CLIPVisionModel, GenerationMixin, Phi3Model
from transformers.modeling_outputs import BaseModelOutputWithPooling, CausalLMOutputWithPast
from transformers.models.phi3.modeling_phi3 import Phi3PreTrainedModel, Phi3RotaryEmbedding
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import can_return_tuple

from vlmtune.architectures.causal_lm import (
    IGNORED_LABEL,
    CheckpointModel,
    count_positions,
    embed_text,
    fill_slots,
    next_token_output,
)
from vlmtune.architectures.phi3v.config import Phi3VConfig


class Phi3VTower(CLIPVisionModel):
    def forward(self, tiles: Tensor, layer_idx: int) -> Tensor:
        """The patches' hidden state `layer_idx`, without running the layers after it."""
        hidden = self.pre_layrnorm(self.embeddings(tiles))
        for layer in self.encoder.layers[: layer_idx % (len(self.encoder.layers) + 1)]:
            hidden = layer(hidden, None)
        return hidden[:, 1:]


class Phi3ImageEmbedding(nn.Module):
    def __init__(self, config: Phi3VConfig) -> None:
        super().__init__()
        self.config = config
        width = 4 * config.vision_config.hidden_size
        self.img_processor = nn.ModuleDict({"vision_model": Phi3VTower(config.vision_config)})
        self.glb_GN = nn.Parameter(torch.zeros(1, 1, width))
        self.sub_GN = nn.Parameter(torch.zeros(1, 1, 1, width))
        self.img_projection = nn.Sequential(
            nn.Linear(width, config.hidden_size), nn.GELU(), nn.Linear(config.hidden_size, config.hidden_size)
        )

    def forward(self, pixel_values: Tensor, image_sizes: Tensor) -> list[Tensor]:
        grids = (torch.as_tensor(image_sizes) // self.config.vision_config.image_size).tolist()
        counts = [1 + rows * columns for rows, columns in grids]
        # The tiles past each image's own are padding, which the tower need not see.
        tiles = torch.cat([views[:count] for views, count in zip(pixel_values, counts, strict=True)])
        patches = self.img_processor["vision_model"](tiles, self.config.img_processor.get("layer_idx", -2))
        images = []
        for views, (rows, columns) in zip(patches.split(counts), grids, strict=True):
            pieces = [self._stitch(views[1:], rows, columns), self.glb_GN[0], self._stitch(views[:1], 1, 1)]
            tiles_first = self.config.embd_layer.get("hd_transform_order") == "sub_glb"
            images.append(torch.cat(pieces if tiles_first else pieces[::-1]))
        return list(self.img_projection(torch.cat(images)).split([len(image) for image in images]))

    def _stitch(self, tiles: Tensor, rows: int, columns: int) -> Tensor:
        """Merge 2 x 2 patches, lay the tiles out as one map, and end each of its lines with `sub_GN`."""
        side = self.config.tile_side
        blocks = tiles.reshape(rows, columns, side, 2, side, 2, -1).permute(0, 2, 1, 4, 3, 5, 6)
        lines = blocks.reshape(rows * side, columns * side, -1)
        return torch.cat([lines, self.sub_GN[0].expand(len(lines), -1, -1)], dim=1).flatten(0, 1)


class Phi3VRotaryEmbedding(Phi3RotaryEmbedding):
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's own length picks the short or long factors, so a row gives the same in any batch."""
        rotate = super().forward
        cos, sin = zip(*(rotate(x, row[None]) for row in position_ids), strict=True)
        return torch.cat(cos), torch.cat(sin)


class Phi3VPreTrainedModel(CheckpointModel, Phi3PreTrainedModel):
    config: Phi3VConfig
    input_modalities = ("image", "text")
    _no_split_modules = ["Phi3DecoderLayer", "Phi3ImageEmbedding"]
    # Another name for embed_tokens, which some checkpoints store as well.
    _keys_to_ignore_on_load_unexpected = [r"vision_embed_tokens\.wte\.weight"]


class Phi3VModel(Phi3VPreTrainedModel, Phi3Model):
    def __init__(self, config: Phi3VConfig) -> None:
        super().__init__(config)
        self.rotary_emb = Phi3VRotaryEmbedding(config)
        self.embed_dropout = nn.Dropout(config.embd_pdrop)
        self.vision_embed_tokens = Phi3ImageEmbedding(config)
        self.post_init()

    def get_image_features(
        self, pixel_values: Tensor, image_sizes: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        return BaseModelOutputWithPooling(pooler_output=self.vision_embed_tokens(pixel_values, image_sizes))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        images = (mm_encoder_outputs or {}).get("image")
        if pixel_values is not None:
            if image_sizes is None:
                raise ValueError("pixel_values needs image_sizes, which say how the tiles are laid out.")
            images = self.get_image_features(pixel_values, image_sizes)
        if input_ids is not None:
            if inputs_embeds is None:
                inputs_embeds = embed_text(self.embed_tokens, input_ids, self.config.vocab_size)
            slots = (input_ids < 0) | (input_ids >= self.config.image_token_id)
            inputs_embeds = fill_slots(inputs_embeds, slots, images, "image")
        elif inputs_embeds is None or images is not None:
            raise ValueError("Pass input_ids, or inputs_embeds with the images already in them.")
        if position_ids is None:
            position_ids = count_positions(inputs_embeds, attention_mask, cache)
        return super().forward(
            inputs_embeds=self.embed_dropout(inputs_embeds),
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            **kwargs,
        )


class Phi3VForCausalLM(Phi3VPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: Phi3VConfig) -> None:
        super().__init__(config)
        self.model = Phi3VModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_image_features(
        self, pixel_values: Tensor, image_sizes: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        return self.model.get_image_features(pixel_values, image_sizes)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Images fill the runs of `image_token_id`, or of negative ids, in order of appearance."""
        decoded = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            pixel_values=pixel_values,
            image_sizes=image_sizes,
            mm_encoder_outputs=mm_encoder_outputs,
            use_cache=use_cache,
            **kwargs,
        )
        if labels is not None:
            labels = labels.masked_fill((labels < 0) | (labels == self.config.image_token_id), IGNORED_LABEL)
        return next_token_output(self.lm_head, decoded, labels, logits_to_keep, kwargs)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """A row that outgrows the short RoPE factors has stale keys, so the step starts over, images too."""
        outgrown = kwargs["position_ids"][:, -1] == self.config.original_max_position_embeddings
        if self.model.rotary_emb.rope_type == "longrope" and inputs_embeds is None and outgrown.any():
            kwargs.update(cache=None, next_sequence_length=None, is_first_iteration=True)
        return super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
