"""Whether a run may use its folder, and where it starts from."""

from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError

from vlmtune.console import notice, say
from vlmtune.engine.backend import Backend
from vlmtune.engine.gradients import LossScale
from vlmtune.engine.loop import Progress
from vlmtune.engine.plan import Plan
from vlmtune.engine.run_folder import PROGRESS, SUMMARY, RunFolder, read_versioned_json
from vlmtune.findings import Finding, InputError
from vlmtune.settings.run_file import RUN_FILE, read_run_file
from vlmtune.settings.schema import Settings, TrainingSettings, TuningSettings

# These decide what the saved state means. The others of their sections only change the steps to come.
FIXED = {*TuningSettings.model_fields, "task", "optim", "ema_decay", "max_image_size", "config_overrides"}
SIZE_OF_A_STEP = {"per_device_train_batch_size", "gradient_accumulation_steps"}
CHANGE_THE_COURSE = set(TrainingSettings.model_fields) | {"dtype", "model_id", "model_max_length"}


def refuse_to_overwrite(settings: Settings, folder: RunFolder) -> None:
    def refuse(message: str, fix: str) -> InputError:
        return InputError(Finding("folder-taken", message, fix))

    for name in ("model_id", "model_local_path", "lora_weight_path"):
        if (source := getattr(settings, name)) and Path(source).resolve().is_relative_to(
            folder.path.resolve()
        ):
            first = Path(source).resolve().relative_to(folder.path.resolve()).parts[:1]
            if not first or folder.path / first[0] in folder.run_files():
                raise refuse(f"output_dir holds the run's own {name}.", "Pick another output_dir.")
    if settings.resume and settings.overwrite_output_dir:
        message = "resume and overwrite_output_dir are both set."
        raise InputError(Finding("conflicting-settings", message, "Keep one of them."))
    if folder.holds_a_run() and not settings.overwrite_output_dir:
        if not settings.resume:
            fix = "Continue it with --resume, replace it with --overwrite_output_dir, or pick another output_dir."
            raise refuse(f"{folder.path} already holds a run or a model.", fix)
        if not (folder.path / RUN_FILE).exists():
            fix = "Start from it with --lora_weight_path or --model_id, and pick another output_dir."
            raise refuse(f"{folder.path} holds a model that is not from a vlmtune run.", fix)
        if (folder.path / SUMMARY).exists() and not folder.checkpoints():
            fix = "Start from it with --lora_weight_path or --model_id, or use --overwrite_output_dir."
            raise refuse(f"The run in {folder.path} is finished, and kept no checkpoint to resume from.", fix)


def starting_point(settings: Settings, folder: RunFolder, backend: Backend, plan: Plan) -> Progress:
    """Restores the last checkpoint into `backend` if the run is resumed."""
    checkpoints = folder.checkpoints() if settings.resume else []
    if not checkpoints:
        if settings.resume:
            notice(f"{folder.path} holds no checkpoint, so the run starts from its first step.")
        return Progress(
            plan.fingerprint(), asdict(LossScale.for_dtype(backend.task.dtype)), step_rows=plan.step_rows
        )

    def refuse(message: str) -> InputError:
        return InputError(
            Finding("cannot-resume", message, "Undo the change, or start a new run in another folder.")
        )

    last = checkpoints[-1]
    progress = Progress(**read_versioned_json(last / PROGRESS))
    then, now = Settings(**read_run_file(last / RUN_FILE)).model_dump(), settings.model_dump()
    changed = {
        name: f"{name} was {then[name]} and is now {now[name]}" for name in now if now[name] != then[name]
    }
    if fixed := [changed[name] for name in changed if name in FIXED]:
        raise refuse(f"Since {last.name}, {'; '.join(fixed)}.")
    if progress.step_rows not in (0, plan.step_rows) and not changed.keys() & SIZE_OF_A_STEP:
        notice(f"The number of ranks has changed. A step keeps its {progress.step_rows} rows.")
        plan.set_step_rows(progress.step_rows)
    if progress.plan != plan.fingerprint():
        raise refuse(f"The rows, their media, the seed or the size of a step have changed since {last.name}.")
    if progress.step > plan.total_steps:
        raise refuse(f"The run now has {plan.total_steps} steps, and {last.name} is past them.")
    for name in sorted(CHANGE_THE_COURSE & changed.keys()):
        notice(f"{changed[name]}.")
    try:
        backend.load_state(last)
    except (OSError, RuntimeError, KeyError, ValueError, EOFError, UnpicklingError) as error:
        message = f"{last} does not load: {str(error)[:300]}"
        raise InputError(
            Finding("run-unreadable", message, "Delete it, and resume from the one before.")
        ) from None
    say(f"Resuming after step {progress.step}.")
    return progress
