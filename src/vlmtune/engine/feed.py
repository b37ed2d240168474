"""Batches made ahead of the step, by worker threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vlmtune.tasks.base import Step, Task


class Feed:
    """`for step in feed: for batch in feed.batches(step)`. Asking for a step again makes its batches afresh."""

    def __init__(
        self, task: Task, steps: Iterable[Step], own_rows: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> None:
        self.task, self.own_rows = task, own_rows
        self.steps = iter(steps)
        self.workers = task.settings.dataloader_num_workers
        self.pool = ThreadPoolExecutor(max(1, self.workers), "vlmtune-feed")
        self.served: Step | None = None
        self.upcoming: deque[Step] = deque()
        self.waiting: deque[tuple[Step, list[Any]]] = deque()
        self.started: deque[tuple[Step, Future[Any]]] = deque()

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *error: object) -> None:
        self.pool.shutdown(cancel_futures=True)

    def __iter__(self) -> Iterator[Step]:
        while self.upcoming or self._plan_another_step():
            yield self.upcoming.popleft()

    def batches(self, step: Step) -> Iterator[Any]:
        if step is self.served:
            self._replan(step)
        self.served = step
        while self._is_next(step):
            with self.task.clock.measure("data"):
                self._start(at_least=1)
                batch = self.started.popleft()[1].result()
                self._start(at_least=0)
            yield batch

    def pass_count(self, step: Step) -> int:
        return step.notes["passes"]

    def _is_next(self, step: Step) -> bool:
        queue: deque[Any] = self.started or self.waiting
        return bool(queue) and queue[0][0] is step

    def _replan(self, step: Step) -> None:
        for _, future in self.started:
            future.cancel()
        self.started.clear()
        self.waiting.clear()
        for each in (step, *self.upcoming):
            self._queue(each)

    def _queue(self, step: Step) -> None:
        passes = self.task.passes(self.own_rows(step.examples))
        step.notes["passes"] = len(passes)
        self.waiting.extend((step, rows) for rows in passes)

    def _plan_another_step(self) -> bool:
        step = next(self.steps, None)
        if step:
            self.upcoming.append(step)
            self._queue(step)
        return step is not None

    def _start(self, at_least: int) -> None:
        while len(self.started) < max(at_least, self.workers) and (self.waiting or self._plan_another_step()):
            if self.waiting:
                step, rows = self.waiting.popleft()
                self.started.append((step, self.pool.submit(self.task.collate, rows, step)))
