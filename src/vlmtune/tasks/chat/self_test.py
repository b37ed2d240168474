"""Does the fast path give what the plain one gives, for this model on this device?

Both run a few real rows through the first and last block of each kind only. A wrong mask, position or feature
shows there as it would in all of them, at a small part of the cost.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmtune.tasks.chat.batches import Batch, Collator
from vlmtune.tasks.chat.loss_module import ChatLoss
from vlmtune.tasks.chat.strands import Medium, Strand
from vlmtune.tuning.blocks import passing_over, repeats

TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}
CANDIDATES = 2000


def telling_strands(strands: Sequence[Strand]) -> list[Strand]:
    """Few and short, but with two that share media, and one of each other sort that the data has."""
    ordered = sorted(strands[:CANDIDATES], key=lambda strand: strand.length)
    chosen: dict[object, Strand] = {}
    for strand in ordered:
        chosen.setdefault((min(2, len(strand.sample.images)), bool(strand.sample.videos)), strand)
    lead = next((strand for strand in chosen.values() if strand.media), ordered[0])
    others = [strand for strand in ordered if strand not in chosen.values()]
    sharing = [s for s in others if [m.key for m in s.media] == [m.key for m in lead.media]]
    return [*chosen.values(), *(sharing or others)[:1]]


def noise_like(medium: Medium) -> Any:
    """Pixels that differ from one medium to the next, and need no decoding."""
    info = medium.info
    frames = len(info.indices) if medium.kind == "video" else 1
    coarse = np.random.default_rng(list(info.digest.encode())).integers(
        0, 256, (frames, 8, 8, 3), dtype=np.uint8
    )
    pictures = [Image.fromarray(each).resize((info.width, info.height)) for each in coarse]
    return pictures[0] if medium.kind == "image" else torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)


@torch.no_grad()
def fast_path_fault(
    module: ChatLoss, collator: Collator, strands: Sequence[Strand], dtype: torch.dtype
) -> str | None:
    """None if the two paths agree. If the plain path itself fails, the trial step will say why."""
    model, family = module.model, module.family
    kinds = getattr(model.config.get_text_config(), "layer_types", None)
    spared = repeats(module.blocks, kinds) + module.tower.blocks[1:]
    groups = [strands] if family.speedups.packing else [[strand] for strand in strands]
    try:
        with passing_over(spared):
            plain = _outcome(module, [collator.padded([strand], noise_like) for strand in strands])
            fast = _outcome(module, [collator.packed(group, noise_like) for group in groups])
        errors = [
            ((a - b).norm() / b.norm().clamp(min=1e-3)).item() for a, b in zip(fast, plain, strict=True)
        ]
    except Exception as error:  # a model that does not take the fast path's arguments may raise anything
        return f"it raised {type(error).__name__}: {str(error)[:200]}"
    is_off = any(not error <= TOLERANCES[dtype] for error in errors) and all(
        t.isfinite().all() for t in plain
    )
    return f"it is off by {max(errors):.2%}" if is_off else None


def _outcome(module: ChatLoss, batches: list[Batch]) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss, and the hidden states at the supervised positions."""
    entering: list[torch.Tensor] = []
    losses, states = [], []
    head = module.model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0].flatten(0, -2))):
        for batch in batches:
            losses.append(module(batch))
            states.append(entering[-1][batch.targets] if batch.padded else entering[-1])
    return torch.stack(losses).sum(), torch.cat(states).float()
