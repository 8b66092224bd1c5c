"""The plain launcher: one `bolt` command for each run."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from planrunner.bolt.ends import Ends
from planrunner.bolt.hook import with_hook
from planrunner.bolt.launcher import Child, Invocation
from planrunner.errors import PlanrunnerError


@dataclass(frozen=True)
class PlainLauncher:
    command: Path
    guarded = False

    async def prepare(self) -> None:
        self.command.stat()  # it may be away during an upgrade

    async def spawn(self, invocation: Invocation, ends: Ends) -> Child:
        if invocation.needs_guard:
            raise PlanrunnerError("a value could take Bolt off PCP, and the transport guard is off")
        stdin, stdout, stderr, log, lifeline = ends.childs
        ends.link_log(invocation.folder, log)
        process = await asyncio.create_subprocess_exec(
            self.command,
            *invocation.arguments,
            cwd=invocation.folder,
            env=with_hook(invocation.env, "plain"),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[log, lifeline],
            start_new_session=True,
        )
        with suppress(ProcessLookupError):  # it has ended already, and its exit will say why
            ends.tie(process.pid)
        return Child(process.pid, process.wait)
