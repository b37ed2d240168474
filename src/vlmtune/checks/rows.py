"""Findings about rows in relation to each other."""

from collections.abc import Sequence

from vlmtune.findings import Finding
from vlmtune.tasks.base import Example


def _place(other: Example, seen_from: Example) -> str:
    same_file = other.sample.file == seen_from.sample.file
    return f"row {other.sample.row}" + ("" if same_file else f" of {other.sample.file}")


def duplicates(examples: Sequence[Example]) -> list[Finding]:
    first: dict[int, Example] = {}
    fix = "Remove it, unless it is meant to count twice."
    return [
        example.sample.finding("duplicate-row", f"It repeats {_place(original, example)}.", fix, "warning")
        for example in examples
        if (original := first.setdefault(example.identity, example)) is not example
    ]


def leaks(training: Sequence[Example], held_out: Sequence[Example]) -> list[Finding]:
    if not held_out:
        return []
    trained = {key: example for example in reversed(training) for key in example.media or (example.identity,)}
    findings = []
    for example in held_out:
        if seen := [trained[key] for key in example.media or (example.identity,) if key in trained]:
            what = "An image or video of this evaluation row" if example.media else "This evaluation row"
            message = f"{what} also occurs in training, in {_place(seen[0], example)}."
            fix = "Keep it on one side, or the held-out scores will flatter the model."
            findings.append(example.sample.finding("eval-in-training", message, fix, "warning"))
    return findings
