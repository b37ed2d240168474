"""The class behind each value of `task`."""

from importlib import import_module

from vlmtune.settings.schema import Settings
from vlmtune.tasks.base import Task


def task_class(settings: Settings) -> type[Task]:
    module = import_module(f"vlmtune.tasks.{settings.task}.task")
    return getattr(module, f"{settings.task.capitalize()}Task")
