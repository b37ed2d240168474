"""Greedy answers to prompts, in batches."""

from collections.abc import Sequence
from typing import Any

import torch

from vlmtune.tasks.chat.batches import Collator, padding_groups
from vlmtune.tasks.chat.loss_module import ChatLoss
from vlmtune.tasks.chat.strands import Strand


def stop_tokens(model: Any, template_stop: int) -> list[int]:
    configured = model.generation_config.eos_token_id
    known = [] if configured is None else [configured] if isinstance(configured, int) else list(configured)
    return list(dict.fromkeys([*known, template_stop]))


@torch.no_grad()
def generate_answers(
    module: ChatLoss,
    collator: Collator,
    prompts: Sequence[Strand],
    limits: Sequence[int],
    size: int,
    fast: bool,
) -> list[str]:
    """`limits` are the most tokens of each answer, so that none depends on its neighbours in the batch."""
    encoder, family = collator.encoder, module.family
    stops = stop_tokens(module.model, encoder.template.stop_token)
    hidden = set(encoder.tokenizer.convert_tokens_to_ids(list(encoder.control_tokens)))
    from_features = fast and family.generates_from_features and family.speedups.feature_cache
    answers = [""] * len(prompts)
    for group in padding_groups(prompts, size, family):
        batch = collator.padded([prompts[index] for index in group], lambda _: None, from_features)
        with module.autocast():
            generated = module.model.generate(
                **module.arguments(batch),
                max_new_tokens=max(limits[index] for index in group),
                do_sample=False,
                num_beams=1,
                use_cache=True,
                eos_token_id=stops,
                pad_token_id=stops[0],
            )
        for index, row in zip(
            group, generated[:, batch.inputs["input_ids"].shape[1] :].tolist(), strict=True
        ):
            end = next((place for place, token in enumerate(row) if token in stops), len(row))
            said = [token for token in row[: min(end, limits[index])] if token not in hidden]
            answers[index] = encoder.tokenizer.decode(said).strip()
    return answers
