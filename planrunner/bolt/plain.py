"""The plain launcher: one `bolt plan run` for each run."""

import asyncio
import json
import os
import shutil
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from planrunner.bolt import project
from planrunner.bolt.launcher import BoltProcess, Exit, Launch
from planrunner.bolt.spool import Spool
from planrunner.errors import PlanrunnerError

MAX_RESULT = 16 * 1024 * 1024
_STDERR_TAIL = 16 * 1024
_TERM_GRACE = 5.0
_PIPE_GRACE = 2.0


@dataclass(frozen=True)
class PlainLauncher:
    command: Path
    extra_env: Mapping[str, str]

    @asynccontextmanager
    async def start(self, launch: Launch) -> AsyncIterator[BoltProcess]:
        async with AsyncExitStack() as cleanup:
            cleanup.push_async_callback(asyncio.to_thread, shutil.rmtree, launch.folder, True)
            try:
                log = Spool()
                cleanup.callback(log.close)
                await asyncio.to_thread(project.write_project, launch, f"/dev/fd/{log.descriptor}")
                transport, process = await asyncio.get_running_loop().subprocess_exec(
                    lambda: _Process(log),
                    self.command,
                    *project.arguments(launch),
                    cwd=launch.folder,
                    env=project.environment(launch, self.extra_env),
                    pass_fds=[log.descriptor],
                    start_new_session=True,
                )
            except OSError as error:
                raise PlanrunnerError(f"cannot start Bolt: {error}") from error
            cleanup.callback(transport.close)
            cleanup.push_async_callback(process.stop)
            stdin = transport.get_pipe_transport(0)
            assert isinstance(stdin, asyncio.WriteTransport)
            stdin.write(json.dumps(launch.params).encode())
            stdin.close()
            yield process


class _Process(asyncio.SubprocessProtocol):
    """Bolt and its process group. A child that holds its pipes does not delay its exit."""

    def __init__(self, log: Spool) -> None:
        self._log = log
        self._stdout = bytearray()
        self._stdout_size = 0
        self._stderr_tail = b""
        self._exited = asyncio.Event()
        self._drained = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self._stdout += data[: MAX_RESULT - len(self._stdout)]
            self._stdout_size += len(data)
        else:
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL:]

    def process_exited(self) -> None:
        self._signal(signal.SIGKILL)  # whatever the plan left behind
        self._exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set()

    def read_log(self) -> bytes:
        return self._log.read()

    async def wait(self) -> Exit:
        await self._exited.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._drained.wait(), _PIPE_GRACE)
        code = self._transport.get_returncode()
        assert code is not None
        return Exit(code, bytes(self._stdout), self._stdout_size, self._stderr_tail)

    async def stop(self) -> None:
        if self._exited.is_set():
            return
        self._signal(signal.SIGTERM)
        try:
            await asyncio.wait_for(self._exited.wait(), _TERM_GRACE)
        except TimeoutError:
            self._signal(signal.SIGKILL)
            await self._exited.wait()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._transport.get_pid(), number)
