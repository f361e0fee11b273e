"""Work that the control loop starts and does not wait for."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import TypeVar

from gpuquota.broker.host import faults

T = TypeVar("T")

_tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps only weak references


def spawn(
    work: Coroutine[object, object, None], on_fault: Callable[[str], object] = lambda cause: None
) -> asyncio.Task[None]:
    """If anyone waits for the work, `on_fault` must answer them."""

    def finished(task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            on_fault(faults.explain(error))

    task = asyncio.get_running_loop().create_task(work)
    _tasks.add(task)
    task.add_done_callback(finished)
    return task


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """For a call that may never return: an executor would run out of threads, and wait for them at exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[T], None] | Callable[[Exception], None], value: object) -> None:
        if not future.done():
            setter(value)  # type: ignore[arg-type]

    def work() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
            try:
                result = call()
            except Exception as error:
                loop.call_soon_threadsafe(settle, future.set_exception, error)
            else:
                loop.call_soon_threadsafe(settle, future.set_result, result)

    threading.Thread(target=work, daemon=True).start()
    return future


async def finishes(future: asyncio.Future[T], seconds: float) -> bool:
    """Waits that long at most, and leaves the future running."""
    if not future.done():
        await asyncio.wait([future], timeout=max(0.0, seconds))
    return future.done()


def within(seconds: float, call: Callable[[], T]) -> T | None:
    """Blocks, so it is only for a rare call on files. None if the call has not returned by then."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future.result() if concurrent.futures.wait([future], seconds).done else None
