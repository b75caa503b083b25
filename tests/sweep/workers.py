"""Runs jobs in other processes, so that one which crashes or hangs costs only its own result."""

import concurrent.futures
import faulthandler
import multiprocessing
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any


def run_all(
    job: Callable[[str], Any], names: Sequence[str], workers: int, timeout: float, set_up: Callable[[], None] | None
) -> Iterator[tuple[str, Any]]:
    """Each name with its job's result, or with None if its process died, as they finish."""
    context = multiprocessing.get_context("spawn")  # a fork cannot use a GPU

    def new_worker() -> concurrent.futures.Executor:
        return concurrent.futures.ProcessPoolExecutor(1, context, set_up)

    # A pool of one for each worker, because a death breaks the whole of its pool.
    idle: queue.SimpleQueue[concurrent.futures.Executor] = queue.SimpleQueue()
    for _ in range(workers):
        idle.put(new_worker())

    def run(name: str) -> tuple[str, Any]:
        worker = idle.get()
        try:
            return name, worker.submit(_within, timeout, job, name).result()
        except BrokenProcessPool:
            worker = new_worker()
            return name, None
        finally:
            idle.put(worker)

    threads = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        for future in concurrent.futures.as_completed([threads.submit(run, name) for name in names]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        with concurrent.futures.ThreadPoolExecutor(workers) as closing:  # each takes a second to unload PyTorch
            for _ in range(workers):
                closing.submit(idle.get().shutdown)


def _within(timeout: float, job: Callable[[str], Any], name: str) -> Any:
    faulthandler.dump_traceback_later(timeout, exit=True)  # from a thread of its own, so native code cannot delay it
    try:
        return job(name)
    finally:
        faulthandler.cancel_dump_traceback_later()
