"""The contract between a worker and whatever starts Bolt for it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from planrunner.bolt.ends import Ends


@dataclass(frozen=True)
class Invocation:
    """One Bolt command."""

    arguments: Sequence[str]
    folder: Path
    env: Mapping[str, str]
    stdin: bytes = field(default=b"", repr=False)
    needs_guard: bool = False
    """It must not be started without the transport guard."""


@dataclass(frozen=True)
class Child:
    """A started Bolt, which leads its own process group."""

    pid: int
    exit_code: Callable[[], Awaitable[int]]
    """Call it once. The code is negative for a signal."""
    many_connections: bool = False
    """Whether Bolt can have a request open for each of its parallel steps. It usually has five."""
    caveat: str | None = None
    """What the run's log should say about how it was started."""


class Launcher(Protocol):
    @property
    def guarded(self) -> bool:
        """Whether a start now would have the transport guard."""

    async def prepare(self) -> None:
        """Get ready for the next start. Raises OSError or PlanrunnerError if it would fail."""

    async def spawn(self, invocation: Invocation, ends: Ends) -> Child:
        """Start Bolt on `ends`, at most once. Raises OSError or PlanrunnerError."""


@dataclass(frozen=True)
class Exit:
    code: int
    """Negative for a signal."""
    stdout: bytes = field(repr=False)
    """The last line that Bolt printed, where it puts its result."""
    stdout_size: int
    """More than `len(stdout)` if that line was cut."""
    stderr_tail: bytes = field(repr=False)
    stderr_size: int
