"""The contract between a worker and whatever starts Bolt for it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Launch:
    """One run of one plan."""

    plan: str
    params: Mapping[str, Any] = field(repr=False)
    folder: Path
    """Where the generated project goes. It must not exist, and is removed afterwards."""
    modulepath: Sequence[Path]
    hiera_config: Path | None
    environment: str
    gateway_url: str
    gateway_token: str = field(repr=False)
    timeout: float


@dataclass(frozen=True)
class Exit:
    code: int
    """Negative for a signal."""
    stdout: bytes = field(repr=False)
    stdout_size: int
    """More than `len(stdout)` if it was cut."""
    stderr_tail: bytes = field(repr=False)


class BoltProcess(Protocol):
    async def wait(self) -> Exit:
        """Return once Bolt has ended. Cancelling the wait leaves Bolt running."""

    async def stop(self) -> None:
        """End Bolt's whole process group: TERM, then KILL."""

    def read_log(self) -> bytes:
        """Return some of what Bolt's logger has written since the last call, or nothing."""


class Launcher(Protocol):
    def start(self, launch: Launch) -> AbstractAsyncContextManager[BoltProcess]:
        """Start Bolt once; never retry. Leaving the block ends it and removes its project."""
