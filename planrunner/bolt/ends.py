"""The descriptors that a Bolt process starts with, and the worker's ends of them."""

import fcntl
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from planrunner.bolt.spool import Spool

LOG_LINK = "bolt.log"


class Pipe(NamedTuple):
    reader: BinaryIO
    writer: BinaryIO


class Ends:
    def __init__(self, cleanup: ExitStack) -> None:
        """Open everything, for `cleanup` to close. Raises OSError."""
        self.stdin, self.stdout, self.stderr, self._lifeline = (_pipe(cleanup) for _ in range(4))
        self.log = Spool()
        cleanup.callback(self.log.close)

    @property
    def childs(self) -> list[int]:
        """Bolt's stdin, stdout, stderr, log and lifeline."""
        streams = (self.stdin.reader, self.stdout.writer, self.stderr.writer)
        return [*(end.fileno() for end in streams), self.log.descriptor, self._lifeline[0].fileno()]

    def link_log(self, folder: Path, descriptor: int) -> None:
        """Make the project's log file lead to the spool, by its number in Bolt's process."""
        (folder / LOG_LINK).symlink_to(f"/dev/fd/{descriptor}")

    def tie(self, pid: int) -> None:
        """Have the kernel kill a process group when this process closes the lifeline, or dies.

        That needs nothing of Bolt, which may be stopped or stuck, and holds whoever its parent is.
        """
        reader = self._lifeline.reader
        if sys.platform == "linux":
            fcntl.fcntl(reader, fcntl.F_SETOWN, -pid)
            fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)

    def hand_over(self) -> None:
        """Close our copies of Bolt's ends, so that each pipe ends when Bolt is done with it."""
        for end in (self.stdin.reader, self.stdout.writer, self.stderr.writer):
            end.close()


def _pipe(cleanup: ExitStack) -> Pipe:
    reader, writer = os.pipe()
    return Pipe(
        cleanup.enter_context(open(reader, "rb", 0)),
        cleanup.enter_context(open(writer, "wb", 0)),
    )
