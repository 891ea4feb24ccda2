"""Work on threads, with results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def cpu_count() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    import loky

    return int(loky.cpu_count())


def in_order(tasks: Iterable[Callable[[], T]], workers: int) -> Generator[T, None, None]:
    """Run `tasks` on threads, only a few ahead of the consumer, so that memory stays level."""
    pool = ThreadPoolExecutor(workers, "lm_dataloader")
    running: deque[Future[T]] = deque()
    try:
        for task in tasks:
            running.append(pool.submit(task))
            while running and (len(running) > 2 * workers or running[0].done()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
