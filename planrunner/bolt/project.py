"""The Bolt project that is generated for each run."""

import json
import math
import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from planrunner.bolt.launcher import Invocation
from planrunner.bolt.repo import Repo
from planrunner.bolt.streams import LOG_LINK
from planrunner.errors import PlanrunnerError
from planrunner.runtime.concurrency import finish_in_thread
from planrunner.runtime.folders import remove_folder


@dataclass(frozen=True)
class GatewayAccess:
    """How Bolt reaches the gateway."""

    url: str
    token: str = field(repr=False)
    cacert: Path
    """Bolt wants a certificate even for plain HTTP."""
    environment: str
    timeout: float
    local_steps: bool = False
    """Whether it allows steps on `localhost`."""


class JournalUse(NamedTuple):
    """What a warm Bolt does about the journal's exact copy."""

    journal: bool = False
    """Whether it keeps one."""
    replay: bool = False
    pure_functions: Sequence[str] = ()


NO_JOURNAL = JournalUse()

_TASK_PLAN = "planrunner_task"


class OneTask(NamedTuple):
    """What a `task:` wrapper runs. It gets a plan of one step, and so all that a plan has."""

    name: str
    target_param: str
    params: Collection[str]
    """The names of the run's parameters. Their values are never written to a file."""

    def plan(self) -> dict[str, Any]:
        """Return the YAML plan. It returns nothing, so that `output` alone decides what is kept."""
        step = {
            "task": self.name,
            "targets": f"${_variable(self.target_param)}",
            "parameters": {
                name: f"${_variable(name)}" for name in self.params if name != self.target_param
            },
        }
        parameters = {_variable(name): {"type": "Any"} for name in self.params}
        return {"parameters": parameters, "steps": [step]}


def _variable(param: str) -> str:
    """Name a task's parameter in its plan, where names such as `facts` are reserved."""
    return f"task_{param}"


@dataclass(frozen=True)
class Project:
    """A temporary Bolt project: its folder, its settings, and the commands that run in it."""

    folder: Path
    modulepath: Sequence[Path]
    extra_env: Mapping[str, str]
    hiera_config: Path | None = None
    gateway: GatewayAccess | None = None
    """Without one, Bolt can only show and read plans."""
    task: OneTask | None = None
    inventory: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Groups and targets, with no transport settings."""
    repo: Repo | None = None
    compiles_at_once: int | None = None
    """Without it, Bolt compiles as many catalogs at once as there are processors."""

    @asynccontextmanager
    async def written(self) -> AsyncIterator["Project"]:
        """Create the folder, and remove it afterwards. Raises PlanrunnerError."""
        try:
            try:
                await finish_in_thread(self._write)
            except OSError as error:
                raise PlanrunnerError(f"cannot write Bolt's project: {error}") from error
            yield self
        finally:
            await finish_in_thread(lambda: remove_folder(self.folder, ignore_errors=True))

    def plan_run(
        self, plan: str, params: Mapping[str, Any], journal: JournalUse = NO_JOURNAL
    ) -> Invocation:
        """Build `bolt plan run`. The parameters go on stdin, so no value is in the arguments."""
        arguments = [*self.arguments("run", plan), "--params", "-"]
        gateway = None
        if self.gateway:
            gateway = {"url": self.gateway.url, "token": self.gateway.token, **journal._asdict()}
            gateway["local_steps"] = self.gateway.local_steps
        stdin = json.dumps(params).encode()
        return Invocation(arguments, self.folder, self.env, stdin, gateway=gateway)

    def task_run(self, params: Mapping[str, Any], journal: JournalUse = NO_JOURNAL) -> Invocation:
        """Build the `bolt plan run` that sends the project's one task."""
        renamed = {_variable(name): value for name, value in params.items()}
        return self.plan_run(_TASK_PLAN, renamed, journal)

    def plan_show(self, plan: str) -> Invocation:
        """Build `bolt plan show`, which reports a plan's parameters."""
        return Invocation(self.arguments("show", plan), self.folder, self.env)

    def arguments(self, action: str, plan: str) -> list[str]:
        """Return the arguments of `bolt plan ACTION` in this project, with JSON output."""
        output = ["--format", "json", "--no-color"]
        return ["plan", action, plan, "--project", str(self.folder), *output]

    @property
    def env(self) -> dict[str, str]:
        """Bolt's whole environment. BOLT_PROJECT, or files in HOME, would beat the project."""
        return {
            "PATH": os.environ.get("PATH", os.defpath),
            "LANG": "C.UTF-8",
            **self.extra_env,
            **(self.repo.env if self.repo else {}),
            "HOME": str(self.folder / "home"),
            "TMPDIR": str(self.folder / "tmp"),
            "BOLT_DISABLE_ANALYTICS": "true",
        }

    def _write(self) -> None:
        folder = self.folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        for private in (folder, folder / "home", folder / "tmp"):
            private.mkdir(mode=0o700)
        settings: dict[str, Any] = {
            "modulepath": [str(path) for path in self.modulepath],
            "analytics": False,
            "save-rerun": False,
            "log": {
                "console": {"level": "fatal"},
                "bolt-debug.log": "disable",
                LOG_LINK: {"level": "info", "append": True},
            },
        }
        if self.task:
            plans = folder / "modules" / _TASK_PLAN / "plans"
            plans.mkdir(parents=True)
            _write_yaml(plans / "init.yaml", self.task.plan())
            settings["modulepath"].insert(0, str(folder / "modules"))
        if self.compiles_at_once:
            settings["compile-concurrency"] = self.compiles_at_once
        if self.hiera_config:
            settings["hiera-config"] = str(self.hiera_config)
        if self.gateway:
            settings["puppetdb"] = self._write_gateway_settings(self.gateway)
        if self.repo and not self.task:
            settings |= self.repo.settings
            self.repo.lay_out(folder, taken={*os.listdir(folder), LOG_LINK})
        _write_yaml(folder / "bolt-project.yaml", settings)

    def _write_gateway_settings(self, gateway: GatewayAccess) -> dict[str, Any]:
        """Point PCP at the gateway, and return the settings that do so for PuppetDB."""
        token, cacert = self.folder / "token", str(gateway.cacert)
        token.touch(mode=0o600)
        token.write_text(gateway.token)
        # With one of these in HOME, neither Bolt nor its catalog compilers read the host's.
        (client_tools := self.folder / "home/.puppetlabs/client-tools").mkdir(parents=True)
        (client_tools / "puppetdb.conf").write_text("{}")
        beyond_the_run = math.ceil(gateway.timeout) + 60  # only the run's own timeout ends a wait
        pcp = {
            "service-url": gateway.url,
            "token-file": str(token),
            "cacert": cacert,
            "task-environment": gateway.environment,
            "job-poll-interval": 1,
            "job-poll-timeout": beyond_the_run,
            "read-timeout": beyond_the_run,
        }
        inventory = {**self.inventory, "config": {"transport": "pcp", "pcp": pcp}}
        # Quoted, since Ruby reads some text that PyYAML leaves bare, such as 1,000, as a number.
        _write_yaml(self.folder / "inventory.yaml", inventory, quote='"')
        return {
            "server_urls": [gateway.url],
            "token": str(token),
            "cacert": cacert,
            "read_timeout": beyond_the_run,
        }


def _write_yaml(path: Path, content: Mapping[str, Any], quote: str | None = None) -> None:
    text = yaml.dump(content, Dumper=yaml.CSafeDumper, default_style=quote)
    path.write_text(text, encoding="utf-8")
