"""RUN, as `eval`, `predict` and `merge` take it: a run folder, a checkpoint, any adapter, or a model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import find_adapter_config_file

from vlmtune.engine.run_folder import RunFolder
from vlmtune.findings import Finding, InputError
from vlmtune.settings.model_aliases import MODEL_ALIASES
from vlmtune.settings.names import current_names
from vlmtune.settings.run_file import RUN_FILE, gather_settings, read_run_file
from vlmtune.settings.schema import Settings
from vlmtune.tasks.base import Task
from vlmtune.tasks.registry import task_class
from vlmtune.tuning.device import prepare_device
from vlmtune.tuning.loading import explained, model_type_of

# These belong to the machine that trained, and not to the model.
NOT_INHERITED = (
    "device",
    "nproc",
    "parallel",
    "deepspeed",
    "offload_optimizer",
    "tf32",
    "attn_implementation",
)
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class OpenedRun:
    """`base` loads the model that the run started from. Both use the processor in `processor_folder`."""

    tuned: Settings
    base: Settings | None
    processor_folder: str | None

    def task(self, settings: Settings) -> Task:
        task = task_class(settings)(settings, self.processor_folder)
        prepare_device(settings, task.device)
        return task


def open_run(run: str, overrides: dict[str, Any]) -> OpenedRun:
    overrides = current_names(overrides, Settings.model_fields)
    folder = Path(run).expanduser()
    run = str(folder.absolute()) if folder.exists() else MODEL_ALIASES.get(run.lower(), run)
    is_ours = (folder / RUN_FILE).is_file()
    saved = read_run_file(folder / RUN_FILE) if is_ours else {}
    saved = {name: value for name, value in saved.items() if name not in NOT_INHERITED}
    if "model_id" in overrides:
        saved.pop("model_local_path", None)
    processor_folder = run if any((folder / name).is_file() for name in TOKENIZER_FILES) else None
    if processor_folder:
        saved.pop("chat_template", None)

    with explained(run, "files"):
        adapter_file = None if folder.is_file() or run == "tubedetr" else find_adapter_config_file(run)
        adapter = json.loads(Path(adapter_file).read_text(encoding="utf-8")) if adapter_file else None
    if is_ours and not adapter and not (folder / "config.json").exists():
        last = RunFolder(run).checkpoints()[-1:]
        fix = (
            f"Name its last checkpoint, {last[0]}, or finish it with --resume." if last else "Train it first."
        )
        raise InputError(Finding("run-unfinished", f"The run in {run} has not finished.", fix))

    if adapter:
        base = {"model_id": adapter.get("base_model_name_or_path")} | saved | overrides
        tuned = base | {"lora_weight_path": run}
    else:
        base = saved | overrides
        tuned = base | {"model_id": run, "model_local_path": None, "lora_weight_path": None}
        tuned["config_overrides"] = overrides.get("config_overrides", {})
        if not is_ours and "task" not in overrides and model_type_of(run) == "tubedetr":
            tuned["task"] = "grounding"
    has_base = bool(adapter) or is_ours
    return OpenedRun(
        gather_settings(None, tuned), gather_settings(None, base) if has_base else None, processor_folder
    )
