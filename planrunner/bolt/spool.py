"""A file in memory for Bolt to write to.

Bolt's logger takes only a regular file, and writes secrets to it: hence no pipe, and no disk.
"""

import mmap
import os
import sys
import tempfile
from typing import BinaryIO

_CHUNK = 256 * 1024


class Spool:
    def __init__(self) -> None:
        self._file = _nameless_file()
        self._read = 0
        self._freed = 0

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def read(self) -> bytes:
        """Return the next bytes that were written, and give their memory back."""
        data = os.pread(self.descriptor, _CHUNK, self._read)
        self._read += len(data)
        if sys.platform == "linux" and self._read - self._freed >= _CHUNK:
            with mmap.mmap(self.descriptor, _CHUNK, offset=self._freed) as pages:
                pages.madvise(mmap.MADV_REMOVE)
            self._freed += _CHUNK
        return data

    def close(self) -> None:
        self._file.close()


def _nameless_file() -> BinaryIO:
    if sys.platform == "linux":
        return open(os.memfd_create("bolt-log"), "r+b")
    return tempfile.TemporaryFile()
