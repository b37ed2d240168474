"""What the language models share: positions, rotary tables, media slots, and the head with its loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, initialization
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep

IGNORED_LABEL = -100


class CheckpointModel(PreTrainedModel):
    """Modules bear the original's names, so checkpoints and adapters load and save without renaming."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_attention_backend = True

    def __init__(self, config: Any) -> None:
        config.refuse_unsupported()
        super().__init__(config)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if type(module).__module__.startswith(__package__) and not isinstance(module, nn.Conv3d):
            for parameter in module.parameters(recurse=False):
                initialization.normal_(parameter, std=0.02)


def count_positions(embeddings: Tensor, attention_mask: Tensor | None, cache: Cache | None) -> Tensor:
    """Each token's position is the number of real tokens before it. Padding gets 0."""
    length = embeddings.shape[1]
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
        real = attention_mask.long()
        return ((real.cumsum(-1) - 1) * real)[:, -length:]
    past = cache.get_seq_length() if cache is not None else 0
    return torch.arange(past, past + length, device=embeddings.device)[None]


def rotary_angles(positions: Tensor, base: Tensor | float, head_size: int) -> Tensor:
    """Angles [rows, tokens, head_size] for half-split rotation. A tensor `base` has one value a row."""
    exponents = torch.arange(0, head_size, 2, device=positions.device).float() / head_size
    bases = torch.as_tensor(base, dtype=torch.float32, device=positions.device).view(-1, 1, 1)
    angles = positions[..., None].float() * (1 / bases**exponents)
    return torch.cat([angles, angles], dim=-1)


def embed_text(table: nn.Module, input_ids: Tensor, vocab_size: int) -> Tensor:
    """Look up ids among which placeholders stand, on either side of the vocabulary."""
    return table(input_ids.masked_fill((input_ids < 0) | (input_ids >= vocab_size), 0))


def fill_slots(embeddings: Tensor, slots: Tensor, encoded: Any, kind: str) -> Tensor:
    """Put the features of `encoded` at `slots`, in order of appearance, in a new tensor."""
    features: Sequence[Tensor] = () if encoded is None else encoded.pooler_output
    slot_count, feature_count = int(slots.sum()), sum(len(medium) for medium in features)
    if slot_count != feature_count:
        raise ValueError(
            f"{kind.capitalize()} features and {kind} tokens do not match, "
            f"tokens: {slot_count}, features: {feature_count}"
        )
    if not feature_count:
        return embeddings
    values = torch.cat(list(features)).to(embeddings.device, embeddings.dtype)
    return embeddings.masked_scatter(slots[..., None].to(embeddings.device), values)


def next_token_output(
    head: nn.Module,
    decoded: Any,
    labels: Tensor | None,
    logits_to_keep: int | Tensor,
    loss_arguments: dict[str, Any],
    scale: float = 1.0,
) -> CausalLMOutputWithPast:
    hidden = slice_logits_to_keep(decoded.last_hidden_state, logits_to_keep)
    # Scaling the head's input equals scaling the logits, and leaves the head's output final.
    logits = head(hidden if scale == 1 else hidden * scale)
    loss = None
    if labels is not None:
        loss = ForCausalLMLoss(logits, labels, logits.shape[-1], **loss_arguments)
    return CausalLMOutputWithPast(
        loss=loss,
        logits=logits,
        cache=decoded.cache,
        hidden_states=decoded.hidden_states,
        attentions=decoded.attentions,
    )


def prompt_mask(inputs: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    """Ones at the real tokens of the prompt, however it was handed to `generate`."""
    if arguments.get("attention_mask") is not None:
        return arguments["attention_mask"].long()
    given = (inputs, arguments.get("inputs_embeds"), arguments.get("input_ids"))
    prompt = next((tensor for tensor in given if tensor is not None), None)
    if prompt is None:
        raise ValueError("Pass the prompt as input_ids or inputs_embeds.")
    return torch.ones(prompt.shape[:2], dtype=torch.long, device=prompt.device)
