"""Which engine a run asks for, and whether that engine can run it. It imports no torch."""

import os
from importlib.util import find_spec
from typing import Any

from vlmtune.console import notice
from vlmtune.engine.parallel.deepspeed_file import settings_in
from vlmtune.engine.parallel.launch import started_ranks
from vlmtune.findings import Finding, InputError
from vlmtune.settings.schema import Settings


def with_engine(settings: Settings) -> Settings:
    """With `parallel` settled, and with what a DeepSpeed file or `accelerate launch` says filled in."""
    settings = _filled(settings, _asked_of_accelerate(settings), "accelerate launch")
    if settings.deepspeed:
        settings = _filled(settings, settings_in(settings.deepspeed), settings.deepspeed)
    if settings.parallel is None and (started_ranks() or settings.nproc) > 1:
        settings = settings.model_copy(update={"parallel": "ddp"})
    if settings.parallel in ("fsdp", "zero3") and settings.gradient_checkpointing == "auto":
        # Ranks that share their weights cannot try a pass again, so they start from the safe end.
        settings = settings.model_copy(update={"gradient_checkpointing": True})
    _refuse_what_cannot_run(settings)
    return settings


def _asked_of_accelerate(settings: Settings) -> dict[str, Any]:
    def variable(name: str) -> str:
        return os.environ.get(f"ACCELERATE_{name}", "none")

    if settings.parallel or settings.deepspeed:
        return {}
    if variable("USE_FSDP").lower() == "true":
        return {"parallel": "fsdp"}
    if variable("USE_DEEPSPEED").lower() != "true":
        return {}
    if (file := variable("DEEPSPEED_CONFIG_FILE")).lower() != "none":
        return {"deepspeed": file}
    engine = {"0": "ddp", "3": "zero3"}.get(variable("DEEPSPEED_ZERO_STAGE"), "zero2")
    offloads = variable("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE") == "cpu"
    return {"parallel": engine} | ({"offload_optimizer": True} if offloads else {})


def _filled(settings: Settings, values: dict[str, Any], source: str) -> Settings:
    """As with a YAML file, what the user set directly wins."""
    if not values:
        return settings
    given = settings.model_dump(exclude_unset=True)
    given = {
        name: value for name, value in given.items() if name not in values or value not in (None, "auto")
    }
    for name in sorted(given.keys() & values.keys()):
        if given[name] != values[name]:
            notice(f"{name} is {given[name]}, which overrides {values[name]} from {source}.")
    return Settings(**values | given)


def _refuse_what_cannot_run(settings: Settings) -> None:
    def refuse(message: str, fix: str) -> InputError:
        return InputError(Finding("engine-cannot", message, fix))

    engine = settings.parallel or "ddp"
    if engine in ("fsdp", "zero3") and settings.q_lora:
        raise refuse(f"{engine} cannot shard 4-bit weights.", "Use --parallel zero2 or ddp, or drop q_lora.")
    if engine != "ddp" and settings.optim == "adamw_8bit":
        fix = "Use --parallel ddp, or optim adamw, whose state is shared out between the ranks."
        raise refuse(f"{engine} cannot shard the state of adamw_8bit.", fix)
    if engine == "ddp" and settings.offload_optimizer:
        raise refuse("Only a sharding engine can offload the optimizer.", "Add --parallel zero2.")
    if engine.startswith("zero") and not find_spec("deepspeed"):
        fix = 'Install it with pip install "vlmtune[deepspeed]", or use --parallel fsdp, which comes with torch.'
        raise InputError(Finding("missing-package", f"{engine} needs DeepSpeed.", fix))
