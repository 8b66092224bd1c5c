"""The child process in which a worker scans and copies code.

On a thread, that work would compete with the event loop for Python's interpreter lock.
"""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, wait
from typing import Any, Concatenate, ParamSpec, TypeVar

from planrunner.code.capture import Capturer
from planrunner.errors import CodeError

Args = ParamSpec("Args")
Result = TypeVar("Result")

_capturer: Capturer  # set in the child only, where it keeps its memory of files between calls


class Copier:
    def __init__(self, capturer: Capturer) -> None:
        self._capturer = capturer
        self._pool: ProcessPoolExecutor | None = None
        # The child ends when this pipe closes: on `close`, or because the worker was killed.
        self._childs_end, self._lifeline = multiprocessing.Pipe(duplex=False)

    async def call(
        self,
        method: Callable[Concatenate[Capturer, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        """Call one of Capturer's methods in the child, which is replaced if it has died."""
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(1, context, _start, (self._capturer, self._childs_end))
        try:
            return await asyncio.wrap_future(self._pool.submit(_call, method, *args, **kwargs))
        except BrokenProcessPool as error:
            self._pool = None
            raise CodeError("the process that copies code was killed") from error

    async def close(self) -> None:
        """End the child at once. The next sweep removes whatever it was drafting."""
        self._lifeline.close()
        if self._pool is not None:
            await asyncio.to_thread(self._pool.shutdown)
        self._childs_end.close()


def _start(capturer: Capturer, lifeline: "Connection[Any, Any]") -> None:
    global _capturer
    _capturer = capturer
    os.nice(5)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the worker's to handle
    threading.Thread(target=_exit_with, args=[lifeline], daemon=True).start()


def _exit_with(lifeline: "Connection[Any, Any]") -> None:
    wait([lifeline])
    os._exit(0)


def _call(method: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    return method(_capturer, *args, **kwargs)
