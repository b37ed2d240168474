"""What the configs share: the original's keys on disk, and refusal of options that are not implemented."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from vlmtune.findings import Finding, InputError


def refuse_other_values(
    values: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]], section: str = ""
) -> None:
    """Name every key of `supported` that `values` sets to anything else. An absent key has its default."""
    findings = [
        unsupported(f"{section}{key}", values[key], " or ".join(map(repr, allowed)))
        for key, allowed in supported.items()
        if key in values and values[key] not in allowed
    ]
    if findings:
        raise InputError(*findings)


def unsupported(key: str, value: Any, supported: str) -> Finding:
    return Finding(
        "unsupported-config",
        f"The model's config sets {key} to {value!r}, which vlmtune does not implement.",
        f"Use a checkpoint in which {key} is {supported}.",
    )


def require_probability(key: str, value: Any) -> None:
    if not (isinstance(value, int | float) and 0 <= value < 1):
        raise InputError(unsupported(key, value, "a number from 0 up to, but not including, 1"))


class CheckpointConfig(PreTrainedConfig):
    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.refuse_unsupported()

    def refuse_unsupported(self) -> None:
        """Models call this again, since an override can arrive after the config is built."""

    def to_diff_dict(self) -> dict[str, Any]:
        saved = super().to_diff_dict()
        # The versions of transformers that run the original code know only the older name.
        return {**saved, "torch_dtype": saved["dtype"]} if "dtype" in saved else saved
