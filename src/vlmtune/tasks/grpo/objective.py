"""GRPO, with the averaging of DAPO and Dr. GRPO and the ratio of GSPO. A group shares its prompt's tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from vlmtune.families.spec import Tensors
from vlmtune.tasks.base import Loss, Mean, Ranks, Step
from vlmtune.tasks.grpo.base import RewardedObjective
from vlmtune.tasks.grpo.rollouts import PromptExample, Terms, padded, unpadded
from vlmtune.tuning.device import moved
from vlmtune.vlm.batching import Batch

PromptStep = Step[PromptExample]


class GrpoObjective(RewardedObjective):
    on_policy = True

    def begin(self, examples: Sequence[PromptExample], ranks: Ranks) -> None:
        if self.settings.beta and not self.starting_weights:
            self.starting_weights.update(ranks.copy_of_weights())

    def draw(self, step: PromptStep, ranks: Ranks) -> PromptStep:
        if not step.training:
            return self.held_out(step, ranks)
        if step.is_trial:
            ranks.map(partial(self.rollouts.sample, step.number), step.examples)  # for its time and memory
            return self.draw_without_weights(step, ranks)
        if not (self.state and (step.number - 1) % self.settings.num_iterations):
            drawn = self._roll_out(step, ranks)
            if self.settings.num_iterations == 1:
                return self._with_completions(step, drawn)
            self.state.update(drawn)
        return self._with_completions(step, self.state)

    def draw_without_weights(self, step: PromptStep, ranks: Ranks) -> PromptStep:
        """One completion of each prompt at full length fills a micro-batch as well as any that may come."""
        ids, terms = [self.stops[0]] * self.rollouts.length, (Terms(1.0, 1 / self.rollouts.length),)
        rows = [replace(row, sequences=(row.prompt.followed_by(ids),), terms=terms) for row in step.examples]
        return replace(step, examples=rows)

    def _roll_out(self, step: PromptStep, ranks: Ranks) -> Tensors:
        """Tensors are [prompts, completions, ...]."""
        groups = ranks.map(partial(self.rollouts.sample, step.number), step.examples)
        drawn = {name: torch.stack([group[name] for group in groups]) for name in groups[0]}
        if self.settings.num_iterations == 1 and not self.settings.beta:
            return drawn
        rows = [
            replace(row, sequences=tuple(map(row.prompt.followed_by, unpadded(ids))))
            for row, ids in zip(step.examples, drawn["ids"], strict=True)
        ]

        def score(rows: Sequence[PromptExample]) -> list[torch.Tensor]:
            scored = self.vlm.score([row.sequences for row in rows], self.budget, self.rollouts.temperature)
            return [padded(group, self.rollouts.length, torch.float32) for group in scored]

        if self.settings.num_iterations > 1:
            drawn["old"] = torch.stack(ranks.map(score, rows))
        if self.settings.beta:
            with ranks.using_weights(self.starting_weights):
                drawn["reference"] = torch.stack(ranks.map(score, rows))
        return drawn

    def _advantages(self, totals: np.ma.MaskedArray) -> np.ndarray:
        scale = self.settings.scale_rewards or ("none" if self.settings.loss_type == "dr_grpo" else "group")
        # Exactly zero for equal rewards, whatever the rounding of their mean.
        advantages = (totals - totals.mean(1, keepdims=True)) * (totals.ptp(1, keepdims=True) > 0)
        if scale != "none":
            advantages /= totals.std(1 if scale == "group" else None, ddof=1, keepdims=True) + 1e-4
        return advantages.filled(0)

    def _with_completions(self, step: PromptStep, drawn: Tensors) -> PromptStep:
        settings, ids = self.settings, [unpadded(group) for group in drawn["ids"]]
        advantages = self._advantages(self.rollouts.totals(drawn["rewards"].numpy()))
        lengths = np.array([list(map(len, group)) for group in ids])
        is_cut = np.array([[each[-1] not in self.stops for each in group] for group in ids])
        counts = ~(is_cut & settings.mask_truncated_completions)
        match settings.loss_type:
            case "grpo" | "gspo":
                weights = 1 / (lengths * lengths.size)
            case "dr_grpo":
                weights = np.full(lengths.shape, 1 / (lengths.size * self.rollouts.length))
            case _:
                weights = np.full(lengths.shape, 1 / max(1, lengths[counts].sum()))

        def terms(*place: int) -> Terms:
            known = {
                name: drawn[name][place][: lengths[place]] for name in ("old", "reference") if name in drawn
            }
            return Terms(float(advantages[place]), float(weights[place]), **known)

        rows = []
        for index, row in enumerate(step.examples):
            # With no advantage and no pull to the reference there is no gradient, and so no pass.
            kept = np.flatnonzero(counts[index] & ((advantages[index] != 0) | bool(settings.beta))).tolist()
            sequences = tuple(row.prompt.followed_by(ids[index][each]) for each in kept)
            tokens = row.prompt.length * bool(sequences) + int(lengths[index, kept].sum())
            rows.append(
                replace(row, tokens=tokens, sequences=sequences, terms=tuple(terms(index, k) for k in kept))
            )
        return replace(self.described(step, ids, drawn["rewards"].numpy(), is_cut), examples=rows)

    def microbatches(self, examples: Sequence[PromptExample]) -> list[list[PromptExample]]:
        return self.split(
            [
                replace(row, tokens=sequence.length, sequences=(sequence,), terms=(terms,))
                for row in examples
                for sequence, terms in zip(row.sequences, row.terms or [Terms(0, 0)], strict=False)
            ]
        )

    def loss(self, batch: Batch, examples: Sequence[PromptExample], step: PromptStep) -> Loss:
        settings, scored = self.settings, self.vlm.logprobs(batch, self.rollouts.temperature)
        terms, logprobs = [each for row in examples for each in row.terms], scored.values
        # Which completion each token belongs to.
        owner = moved(
            torch.arange(len(terms)).repeat_interleave(torch.tensor(scored.lengths)), logprobs.device
        )
        table = [(each.advantage, each.weight, n) for each, n in zip(terms, scored.lengths, strict=True)]
        advantage, weight, length = moved(torch.tensor(table), logprobs.device)[owner].T

        def joined(parts: list[torch.Tensor | None]) -> torch.Tensor:
            known = [each for each in parts if each is not None]
            return moved(torch.cat(known), logprobs.device) if known else logprobs.detach()

        log_ratio = logprobs - joined([each.old for each in terms])
        level = settings.importance_sampling_level or (
            "sequence" if settings.loss_type == "gspo" else "token"
        )
        if level == "sequence":
            ratio = (log_ratio.new_zeros(len(terms)).index_add(0, owner, log_ratio)[owner] / length).exp()
        else:
            ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon))
        losses, metrics = -torch.minimum(ratio * advantage, clipped * advantage), {}
        if settings.beta:
            difference = joined([each.reference for each in terms]) - logprobs
            kl = (difference.expm1() - difference) * log_ratio.exp()
            losses, metrics = losses + settings.beta * kl, {"kl": Mean(kl.sum(), len(kl))}
        if settings.num_iterations > 1:
            metrics["clip_ratio"] = Mean((clipped * advantage < ratio * advantage).sum(), len(ratio))
        return Loss((losses * weight).sum(), metrics)
