"""TensorBoard and Weights & Biases, for those who ask for them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xxhash

from vlmtune.console import notice
from vlmtune.engine.events import Event, Follower
from vlmtune.settings.schema import Settings


@contextmanager
def trackers(settings: Settings, folder: Path, done: int, interval: int) -> Iterator[Follower]:
    with ExitStack() as stack:
        writer = run = None
        for name in settings.report_to:
            if not find_spec(name):
                notice(f"report_to {name} has no effect, since it is not installed: pip install {name}")
            elif name == "tensorboard":
                from torch.utils.tensorboard import SummaryWriter

                logs = settings.logging_dir or str(folder / "logs")
                writer = stack.enter_context(closing(SummaryWriter(logs, purge_step=done + 1)))
            else:
                run = stack.enter_context(_wandb_run(settings, folder))
        if settings.logging_dir and "tensorboard" not in settings.report_to:
            notice("logging_dir has no effect without report_to tensorboard.")

        def send(event: Event) -> None:
            if "loss" in event and event["step"] % interval:
                return
            section = "train" if "loss" in event else "eval"
            values = {
                f"{section}/{name.removeprefix('eval_')}": value
                for name, value in event.items()
                if name not in ("step", "rank_tokens")
            }
            for name, value in values.items() if writer else ():
                writer.add_scalar(name, value, event["step"])  # type: ignore[union-attr]
            if run:
                run.log(values, step=event["step"])

        yield send


def _wandb_run(settings: Settings, folder: Path) -> Any:
    import wandb

    options: dict[str, Any] = {
        "name": settings.run_name,
        "dir": str(folder),
        "config": settings.model_dump(mode="json"),
    }
    options["group"] = xxhash.xxh32_hexdigest(bytes(folder))  # a resumed run joins its earlier parts
    try:
        return wandb.init(**options, settings=wandb.Settings(quiet=True))
    except wandb.Error as error:
        notice(f"wandb is logging offline, for `wandb sync` later: {error}")
        return wandb.init(**options, mode="offline", settings=wandb.Settings(quiet=True))
