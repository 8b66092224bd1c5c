"""Ending a Bolt that uses too much memory, together with all that it has started.

It is measured, since the kernel's limits for a process count addresses that were only reserved,
such as each parallel branch's stack, and a control group needs privileges.
"""

import asyncio
import math
import mmap
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from planrunner.bolt.launcher import Child
from planrunner.runtime import host_memory
from planrunner.runtime.loops import repeating

_INTERVAL = 0.25
_STEADY_INTERVAL = 2.0
_MB_FOR_A_COMPILE = 256  # twice what Puppet takes for a small catalog


class _Process(NamedTuple):
    pid: int
    parent: int
    session: int
    resident: int


class MemoryLimit:
    """Looks at all the Bolts of one launcher.

    That means reading every process's figures. So it does that several times a second only while
    the host's use of memory moves, by a tenth of the limit.
    """

    def __init__(self, most_mb: int) -> None:
        self._most_mb = most_mb
        self._watched: dict[int, asyncio.Future[str]] = {}
        self._looked_at = -math.inf
        self._host_used = 0

    @classmethod
    @asynccontextmanager
    async def enforced(cls, most_mb: int) -> AsyncIterator["MemoryLimit"]:
        limit = cls(most_mb)
        async with repeating(limit._enforce, _INTERVAL):
            yield limit

    def watching(self, child: Child) -> Child:
        """Return the same child, which is watched until it has ended."""
        excess = self._watched[child.pid] = asyncio.get_running_loop().create_future()

        async def exit_code() -> int:
            try:
                return await child.exit_code()
            finally:
                self._watched.pop(child.pid, None)

        return replace(
            child, exit_code=exit_code, excess=lambda: excess.result() if excess.done() else None
        )

    async def _enforce(self) -> None:
        if not self._watched:
            return
        most, now, host_used = self._most_mb * 2**20, time.monotonic(), host_memory.used_bytes()
        if (
            now - self._looked_at < _STEADY_INTERVAL
            and abs(host_used - self._host_used) < most / 10
        ):
            return
        self._looked_at, self._host_used = now, host_used
        too_large = await asyncio.to_thread(_over, list(self._watched), most)
        for bolt, pids in too_large.items():
            if (excess := self._watched.pop(bolt, None)) is not None:
                excess.set_result(
                    f"the plan used more than {self._most_mb:,} MiB of memory, and was ended;"
                    " limits.max_plan_memory_mb sets that limit"
                )
                for pid in pids:
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)


def compiles_at_once(most_mb: int | None) -> int | None:
    """Return how many catalog compiles fit the limit, if Bolt's one for each processor do not."""
    if most_mb is None or sys.platform != "linux":
        return None
    fitting = max(1, most_mb // _MB_FOR_A_COMPILE)
    return fitting if fitting < len(os.sched_getaffinity(0)) else None


def _over(bolts: Collection[int], most: int) -> dict[int, list[int]]:
    """Return the processes of each Bolt that is over the limit, with its own first."""
    started_by = defaultdict(list)
    processes = _processes()
    for process in processes.values():
        started_by[process.parent].append(process)
        started_by[process.session].append(process)  # its parent may have ended
    found = {}
    for bolt in processes.keys() & bolts:
        family, waiting = {}, [processes[bolt]]
        while waiting:
            if (process := waiting.pop()).pid not in family:
                family[process.pid] = process
                waiting += started_by[process.pid]
        # The quick figure counts a shared page once for each process, so it is never too low.
        resident = sum(process.resident for process in family.values())
        if resident > most and sum(map(_share, family.values())) > most:
            found[bolt] = list(family)
    return found


def _processes() -> dict[int, _Process]:
    found = {}
    with suppress(FileNotFoundError):  # only Linux has /proc
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError, IndexError):
                fields = _read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
                resident = int(fields[21]) * mmap.PAGESIZE
                found[pid] = _Process(pid, int(fields[1]), int(fields[3]), resident)
    return found


def _share(process: _Process) -> int:
    """Return a process's bytes, with each shared page divided among those that have it."""
    try:
        return int(_read(f"/proc/{process.pid}/smaps_rollup").split(b"\nPss:")[1].split()[0]) * 1024
    except PermissionError:
        return process.resident
    except (OSError, IndexError):  # it has ended
        return 0


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)
