"""From the settings to a backend. An engine's library is imported only when it is asked for."""

from vlmtune.engine.backend import Backend
from vlmtune.engine.parallel.world import World
from vlmtune.tasks.base import Task


def backend_for(task: Task, world: World) -> Backend:
    engine = task.settings.parallel
    if engine == "fsdp":
        from vlmtune.engine.parallel.fsdp import Fsdp

        return Fsdp(task, world)
    if engine in ("zero2", "zero3"):
        from vlmtune.engine.parallel.zero import Zero2, Zero3

        return (Zero2 if engine == "zero2" else Zero3)(task, world)
    if world.ranks > 1:
        from vlmtune.engine.parallel.ddp import Ddp

        return Ddp(task, world)
    return Backend(task, world)
