"""The settings that only `--task denoise` reads. The names are llm-foundry's."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field


def _numbers(value: Any) -> list[Any]:
    """Every number in order, however it was nested or spelt: `3 0.15`, `3,0.15` or `[[3, 0.15]]`."""
    if isinstance(value, list | tuple):
        return [number for item in value for number in _numbers(item)]
    if isinstance(value, str):
        return value.translate(str.maketrans("[](),", "     ")).split()
    return [] if value is None else [value]


def _in_pairs(value: Any) -> list[Any]:
    numbers = _numbers(value)
    if len(numbers) % 2:
        raise ValueError("it is not a list of pairs, such as [[3, 0.15], [8, 0.5]]")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


SpanTask = tuple[Annotated[float, Field(ge=1)], Annotated[float, Field(gt=0, lt=1)]]
Ratio = Annotated[float, Field(gt=0, le=1)]


class DenoiseSettings(BaseModel):
    """Denoising"""

    span_mean_lengths_and_ratios: Annotated[list[SpanTask], BeforeValidator(_in_pairs)] = Field(
        [(3, 0.15), (8, 0.5)], description="Span tasks: each a mean span length and a share to mask."
    )
    sequence_mask_ratios: Annotated[list[Ratio], BeforeValidator(_numbers)] = Field(
        [0.25], description="Continuation tasks: each the mean share of the text to predict."
    )
    denoise_tags: bool = Field(True, description="Begin each row with its task's tag, such as [NLU].")
    context_eos: bool = Field(False, description="End the corrupted text with the end-of-text token.")
