"""A whole installation for one test: the PE simulator, the service, and ways to call it."""

import asyncio
import inspect
import json
import os
import shutil
import socket
import ssl
import sys
import textwrap
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import pytest
import yaml

from planrunner import service
from planrunner.bolt.launcher import NoBoltError, find_bolt
from planrunner.client import Client
from planrunner.config import Config
from planrunner.db import schema
from planrunner.model import Run
from planrunner.sandbox import standin
from planrunner.sandbox.site import Site
from planrunner.store import tokens
from planrunner.wire import ResultQuery
from tests.forkserver import Forked

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
NO_BOLT = "NEEDS REAL BOLT"
PATIENCE = 60

ROLES = {
    "helpdesk": {"users": ["helpdesk1", "helpdesk2"]},
    "auditor": {"users": ["auditor"], "can": ["view_all"]},
    "admin": {"users": ["admin"], "can": ["view_all", "cancel_any", "freeze", "publish_code"]},
}
TARGETS = {"targets": {"type": "TargetSpec"}}
WRAPPERS = {
    "hiplan": {"plan": "solarch::hiplan", "params": {"message": {"type": "String"}}},
    "long": {
        "plan": "solarch::long",
        "params": TARGETS | {"seconds": {"type": "Numeric", "default": 0}},
    },
    "caught": {"plan": "solarch::caught", "params": TARGETS},
    "outer": {"plan": "solarch::outer", "params": TARGETS},
    "inner": {"plan": "solarch::inner", "environments": ["production", "feature_*"]},
}


def bolt_if_any():
    """Puppet's packages clear Ruby's variables, and are used as they are."""
    with suppress(NoBoltError):
        found = find_bolt()
        return found if found.is_relative_to("/opt/puppetlabs") else ROOT / "tests/bytecode/bolt"
    return None


def real_bolt():
    return bolt_if_any() or pytest.skip(f"{NO_BOLT}: no `bolt` was found")


def program(name):
    return shutil.which(name) or pytest.skip(f"needs `{name}`, which .ci/run installs")


async def until(condition, patience=PATIENCE, interval=0.05):
    """Return the first true value of `condition`, which may be async."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        await asyncio.sleep(interval)
    raise AssertionError(f"never became true: {inspect.getsource(condition).strip()}")


def skip_ahead(seconds):
    """Move the event loop's clock on, so that a timeout passes once the test is ready for it."""
    loop = asyncio.get_running_loop()
    clock = loop.time
    loop.time = lambda: clock() + seconds


def processes(marker):
    """Return the ids of the living processes that have `marker` in their command line."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if str(marker).encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Finished(NamedTuple):
    code: int
    out: str
    err: str


async def spawn(*argv, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
    return await asyncio.create_subprocess_exec(*map(str, argv), **pipes | options)


async def finish(process, stdin=b"", patience=PATIENCE):
    try:
        out, err = await asyncio.wait_for(process.communicate(stdin), patience)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return Finished(process.returncode, (out or b"").decode(), (err or b"").decode())


async def execute(*argv, stdin=b"", patience=PATIENCE, **options):
    return await finish(await spawn(*argv, **options), stdin, patience)


class Reply(NamedTuple):
    status: int
    headers: dict
    body: object


class Hold:
    """A task that stays running on each node until the test lets it go."""

    def __init__(self):
        self.arrived = []
        self.on_arrival = lambda: None
        self._released = set()
        self._changed = asyncio.Event()

    async def __call__(self, node, params):
        self.arrived.append(node)
        self.on_arrival()
        while not self._released & {node, "*"}:
            await self._changed.wait()
        return {"held": node}

    def release(self, node="*"):
        self._released.add(node)
        self._changed.set()
        self._changed.clear()


class StrictClient(Client):
    """It refuses an enum value that it does not know, as the client of release 0.1.0 does."""

    def _parse(self, model, status, body):
        tolerated = super()._parse(model, status, body)
        assert model.model_validate_json(body) == tolerated
        return tolerated


class Lab(AsyncExitStack):
    command = (sys.executable, "-m", "planrunner")
    tls = None
    from_scratch = False
    """Whether the service's processes load everything themselves, and share no memory."""

    def __init__(self, site, bolt, plans, launcher="plain"):
        super().__init__()
        self.launcher = launcher
        self.site, self.pe, self.bolt = site, site.simulator, bolt
        self.live = site.environments / "production"
        self.state = site.root / "state"
        self.tokens = {}
        self._service = AsyncExitStack()
        self.push_async_callback(self.stop)
        shutil.copytree(FIXTURES / plans, self.live / "modules", dirs_exist_ok=True)
        shutil.rmtree(site.root / "rbac" / "wrappers")
        (site.root / "rbac" / "wrappers").mkdir()
        (site.root / "rbac" / "roles.yaml").write_text(yaml.safe_dump(ROLES))
        for name, fields in WRAPPERS.items():
            self.wrap(name, **fields)

    def wrap(self, name, **fields):
        usual = {"allow": ["helpdesk", "admin"], "nodes": {"match": ["*"]}}
        path = self.site.root / "rbac" / "wrappers" / f"{name}.yaml"
        path.write_text(yaml.safe_dump(usual | WRAPPERS.get(name, {}) | fields))

    def set_roles(self, **changes):
        (self.site.root / "rbac" / "roles.yaml").write_text(yaml.safe_dump(ROLES | changes))

    def plan(self, name, *steps, **fields):
        """Add a YAML plan and its wrapper. A step that is text naps on those nodes."""
        steps = [{"task": "solarch::nap", "targets": s} if isinstance(s, str) else s for s in steps]
        self.site.edit({f"modules/solarch/plans/{name}.yaml": yaml.safe_dump({"steps": steps})})
        self.wrap(name, plan=f"solarch::{name}", **fields)

    def puppet_plan(self, name, body, **fields):
        """Add a Puppet plan that takes `$targets`, and its wrapper."""
        text = f"plan lab::{name}(TargetSpec $targets) {{\n{textwrap.dedent(body)}\n}}\n"
        self.site.edit({f"modules/lab/plans/{name}.pp": text})
        self.wrap(name, plan=f"lab::{name}", params=TARGETS, **fields)

    async def install(self, *modules):
        """Copy public modules from Bolt's modulepath, so that the project need not hold them."""
        home = self.site.root
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "BOLT_DISABLE_ANALYTICS": "true"}
        shown = await execute(self.bolt, "module", "show", "--format", "json", env=env, cwd=home)
        for name in modules:
            found = [Path(folder, name) for folder in json.loads(shown.out)]
            if not (found := [path for path in found if path.is_dir()]):
                pytest.skip(f"{NO_BOLT}: the module {name} is not on this Bolt's modulepath")
            shutil.copytree(found[0], self.live / "modules" / name)

    async def install_patching(self):
        """Install the public `patching` plan, and return the values that its wrapper must fix."""
        await self.install("patching", "stdlib", "puppet_agent", "reboot", "facts")
        plan = """plan lab::monitor(TargetSpec $targets, String $action, Boolean $noop = false) {
          return({ 'ok_targets' => $targets, 'failed_results' => {} })
        }"""
        self.site.edit({"modules/lab/plans/monitor.pp": plan})
        snapshots = {"snapshot_create": False, "snapshot_delete": False}
        return snapshots | {"monitoring_plan": "lab::monitor"}

    def script(self, body, *, shows_plans=False):
        """Have a Python script in Bolt's place. `log` is its log file.

        Unless it `shows_plans`, it gives no answer to `plan show`, so no wrapper is disabled.
        """
        self.bolt = self.site.root / "scripted-bolt"
        start = "import json, os, signal, subprocess, sys, time\n"
        start += "" if shows_plans else "params = json.load(sys.stdin)\n"
        start += "if sys.argv[3].startswith('planrunner_outline'): sys.exit(1)\n"
        start += "out, log = sys.stdout.buffer, open('bolt.log', 'ab', 0)\n"
        start += "RECORD = b'2026-01-02T03:04:05.678901 INFO   [main] [Puppet] '\n"
        self.bolt.write_text(f"#!{sys.executable}\n{start}{textwrap.dedent(body)}")
        self.bolt.chmod(0o755)

    def hold(self, task="solarch::nap"):
        hold = self.pe.fleet.behaviours[task] = Hold()
        return hold

    def rewrite(self, old, new, environment="production"):
        """Edit the versioned plans in place."""
        for path in (self.site.environments / environment).glob("modules/solarch/plans/*er.*"):
            path.write_text(path.read_text().replace(old, new))

    async def configure(self, **sections):
        sections["code"] = {"poll_interval": 0.1, "quiet_period": 0.2} | sections.get("code", {})
        sections["limits"] = {"refusals_per_minute": 10_000} | sections.get("limits", {})
        bolt = {"command": str(self.bolt), "launcher": self.launcher}
        sections["bolt"] = bolt | sections.get("bolt", {})
        self.config_file = self.site.write_config(**sections)
        self.config = Config.load(self.config_file)
        if users := {"admin", "helpdesk1", "helpdesk2", "auditor", "nobody"} - set(self.tokens):
            async with service.database_on_host(self.config) as database:
                for user in users:
                    self.tokens[user] = await database.write(tokens.create, user, "test")

    async def start(self, *, worker=True, ready=True, **sections):
        """Start the service in this process."""
        await self.configure(**sections)
        started = service.started(self.config, api=True, worker=worker)
        running = self.service = await self._service.enter_async_context(started)
        if worker:
            self._service.callback(running.worker.cancel_runs)
        await self._connect(running.url, ready)
        return self

    async def start_without_worker(self, **sections):
        """Publish the code, and then run the API alone, so that runs stay queued."""

        async def publishes_have_ended():  # the service is ready a moment before that
            listing = await self.client.environments()
            return not any(each.publishing_since for each in listing.items)

        await self.start(**sections)
        await until(publishes_have_ended)
        await self.stop()
        return await self.start(worker=False, **sections)

    async def stop(self):
        await self._service.aclose()

    async def start_process(self, command, ready=True):
        """Start `planrunner serve`, `api` or `worker`, as configured before."""
        log = self.site.root / f"{command}-{time.monotonic_ns()}.log"
        with log.open("w") as file:
            start = self.spawn if self.from_scratch else self.fork
            process = await start(command, "-c", self.config_file, stderr=file)
        process.log = lambda: [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        wanted = "api_listening" if command == "api" else "worker_started"
        await until(lambda: process.returncode or wanted in log.read_text())
        assert process.returncode is None, log.read_text()
        if command != "worker":
            await self._connect(next(e["url"] for e in process.log() if "url" in e), ready)
        return process

    def _env(self, user):
        return os.environ | {
            "PLANRUNNER_URL": getattr(self, "url", ""),
            "PLANRUNNER_TOKEN": self.tokens.get(user, ""),
            "HOME": str(self.site.root / "home"),
        }

    async def spawn(self, *arguments, user="admin", account=(), **options):
        """`user` is whose token the command has, and `account` whose process it is."""
        options.update(account)
        process = await spawn(*self.command, *arguments, env=self._env(user), **options)

        async def end():
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

        self.push_async_callback(end)
        return process

    async def fork(self, *arguments, user="admin", **streams):
        process = await Forked.start(list(map(str, arguments)), self._env(user), **streams)
        self.push_async_callback(process.end)
        return process

    async def cli(self, *arguments, stdin=b"", user="admin"):
        return await finish(await self.fork(*arguments, user=user, stdin=stdin))

    async def _connect(self, url, ready):
        self.url = url
        if url.startswith("https:"):
            self.tls = ssl.create_default_context(cafile=self.pe.cacert)
        self.client = await self.client_of("admin")
        if ready:
            await until(self.ready)

    async def client_of(self, user):
        return await self.enter_async_context(StrictClient(self.url, self.tokens[user], self.tls))

    async def ready(self):
        return (await self.http("GET", "/readyz")).status == 200

    async def http(self, method, path, *, user="admin", headers=None, **options):
        auth = {"Authorization": f"Bearer {self.tokens[user]}"} if user else {}
        headers = auth | (headers or {})
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=self.tls or True)) as session,
            session.request(method, self.url + path, headers=headers, **options) as reply,
        ):
            body = await (
                reply.json(content_type=None) if "json" in reply.content_type else reply.text()
            )
            return Reply(reply.status, reply.headers, body)

    async def post_run(self, wrapper, params=None, *, user="admin", key=None, **fields):
        body = {"wrapper": wrapper, "params": params or {}, **fields}
        headers = {"Idempotency-Key": key} if key else None
        return await self.http("POST", "/api/v1/runs", json=body, user=user, headers=headers)

    async def submit(self, wrapper, environment=None, user="admin", **params):
        reply = await self.post_run(wrapper, params, environment=environment, user=user)
        assert reply.status == 202, reply
        return Run.model_validate(reply.body)

    async def ended(self, run):
        return await asyncio.wait_for(self.client.follow(run.id), PATIENCE)

    async def run(self, wrapper, environment=None, **params):
        return await self.ended(await self.submit(wrapper, environment, "admin", **params))

    async def when(self, run, condition):
        """Return the run once it meets `condition`."""

        async def meets():
            found = await self.client.get(run.id)
            return found if condition(found) else None

        return await until(meets)

    async def results(self, run, **query):
        return (await self.client.results(run.id, ResultQuery(**query))).items

    async def make_due(self, schedule, seconds=60):
        """Make a schedule's latest ticks due, once a worker has seen its file."""
        query = schema.schedules.update().filter_by(name=schedule)
        earlier = query.values(done_until=schema.schedules.c.done_until - seconds)
        async with service.database_on_host(self.config) as database:
            await until(lambda: database.write(lambda conn: conn.execute(earlier).rowcount))

    async def job_accepted(self, run):
        """Return the run once PE has accepted its first job."""
        return await self.when(run, lambda found: found.jobs and found.jobs[0].pe_job)

    async def waiting(self, run, kind):
        return await self.when(run, lambda r: r.waiting_for and r.waiting_for.kind == kind)

    async def logged(self, run, text):
        async def holds():
            return text in await self.client.log(run.id)

        await until(holds)

    async def environment(self, name="production", when=lambda found: True):
        """Return an environment once nothing is on its way to it, and it meets `when`."""

        async def meets():
            listing = await self.client.environments()
            found = next((item for item in listing.items if item.name == name), None)
            settled = found and not (found.publishing_since or listing.announced)
            return found if settled and when(found) else None

        return await until(meets)

    async def answers(self, code, *arguments, **options):
        """Return the reply to a submit, once its code is this one. None is for a 202."""

        async def replied():
            reply = await self.post_run(*arguments, **options)
            return reply if reply.body.get("code") == code else None

        return await until(replied)

    async def audit(self, query=""):
        return (await self.http("GET", f"/api/v1/audit?limit=500&{query}")).body["items"]

    async def all_runs(self):
        return (await self.http("GET", "/api/v1/runs?limit=500")).body["items"]

    def sent(self, command):
        """Return the bodies of the commands of one kind that reached the PE simulator."""
        return [call["body"] for call in self.pe.calls if call["path"].endswith(f"/{command}")]

    def stored(self):
        """Return every byte under state_dir, but for the code."""
        files = [p for p in self.state.rglob("*") if p.is_file() and not p.is_symlink()]
        files = [path for path in files if "revisions" not in path.parts]
        return b"".join(path.read_bytes() for path in files)


@asynccontextmanager
async def shared_lab(folder):
    """A lab on the Bolt stand-in, for a fixture that serves a whole module."""
    async with (
        Site.open(folder) as site,
        Lab(site, standin.install(folder), "yaml_plans") as lab,
    ):
        yield lab
