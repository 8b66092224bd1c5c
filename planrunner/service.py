"""Putting the service together from its config, and taking it apart on a signal."""

import asyncio
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

import structlog

from planrunner.bolt.command import find_bolt
from planrunner.bolt.plain import PlainLauncher
from planrunner.code.capture import Capturer
from planrunner.code.copier import Copier
from planrunner.code.live import list_environments
from planrunner.code.revisions import Revisions
from planrunner.config import Config
from planrunner.errors import PlanrunnerError
from planrunner.pe.https import open_session
from planrunner.pe.orchestrator import Orchestrator
from planrunner.pe.token import read_secret, read_token
from planrunner.periodic import repeating
from planrunner.policy.rules import Policy, load_policy
from planrunner.runs import reap
from planrunner.runs.context import Context
from planrunner.store import environments, tokens
from planrunner.store.database import Database
from planrunner.store.vault import Vault
from planrunner.web import server
from planrunner.worker.gateway import Gateway
from planrunner.worker.publisher import Publisher
from planrunner.worker.supervisor import Equipment
from planrunner.worker.worker import Worker, new_worker_id

log = structlog.get_logger()


@dataclass(frozen=True)
class Service:
    url: str | None
    worker: Worker | None


async def run_until_signalled(config: Config, *, api: bool, worker: bool) -> None:
    """The first SIGTERM or SIGINT lets running plans finish; a second one cancels them."""
    _prepare_process()
    stopping = asyncio.Event()
    async with started(config, api=api, worker=worker) as service:

        def on_signal() -> None:
            if stopping.is_set() and service.worker:
                service.worker.cancel_runs()
            stopping.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        await stopping.wait()
    log.info("stopped")


@asynccontextmanager
async def started(config: Config, *, api: bool, worker: bool) -> AsyncIterator[Service]:
    """Run the API, a worker, or both. Raises ConfigError before it claims or accepts anything."""
    policy = read_policy(config) if api else None
    async with AsyncExitStack() as stack:
        with _blaming(config, "state_dir", "choose a folder that this user can write"):
            database = await stack.enter_async_context(Database.open(config.state_dir))
            vault = Vault(config.state_dir)
        runner = await _worker(config, database, vault, stack) if worker else None
        url = None
        if policy:
            context = Context(database, policy, vault, config.code.submit_wait)
            with _blaming(config, "listen", "choose a free port on one of this host's addresses"):
                url = await stack.enter_async_context(server.listening(context, config.listen))
            log.info("api_listening", url=url, wrappers=len(policy.wrappers))
        if runner:  # entered last, so that the API stays up while it drains
            await stack.enter_async_context(runner.working())
        else:
            reaper = reap.Reaper(database, only_without_workers=True)
            await stack.enter_async_context(repeating(reaper.step, reap.PAUSE))
        yield Service(url, runner)


def read_policy(config: Config) -> Policy:
    if not os.path.isdir(config.rbac_dir):
        mend = "create it, with roles.yaml and wrappers/ inside"
        raise config.error("rbac_dir", f"{config.rbac_dir} is not a folder; {mend}")
    return load_policy(config.rbac_dir)


async def create_token(config: Config, user: str) -> str:
    with _blaming(config, "state_dir", "run this as the service's user"):
        async with Database.open(config.state_dir) as database:
            return await database.write(tokens.create, user)


async def _worker(
    config: Config, database: Database, vault: Vault, stack: AsyncExitStack
) -> Worker:
    code = config.code
    if not await database.read(environments.known):  # once there are revisions, they still serve
        with _blaming(config, "code.environments_dir"):
            _require_environments(config)
    with _blaming(config, "bolt.command"):
        launcher = PlainLauncher(find_bolt(config.bolt.command), config.bolt.env)
    revisions = Revisions(config.state_dir / "revisions")
    equipment = Equipment(
        worker=new_worker_id(),
        database=database,
        vault=vault,
        revisions=revisions,
        runs_dir=config.state_dir / "runs",
        launcher=launcher,
        gateway=Gateway(),
        pe=await _orchestrator(config, stack),
    )
    copier = Copier(Capturer(code.environments_dir, code.base_modules, config.state_dir, revisions))
    stack.push_async_callback(copier.close)
    log.info("bolt_found", command=str(launcher.command), launcher="plain")
    return Worker(
        equipment, Publisher(code, database, revisions, copier), config.limits.max_running
    )


def _require_environments(config: Config) -> None:
    try:
        list_environments(config.code.environments_dir)
    except PlanrunnerError as error:
        mend = "name the folder that holds production/, and let this user read it"
        raise PlanrunnerError(f"{error}; {mend}") from error


async def _orchestrator(config: Config, stack: AsyncExitStack) -> Orchestrator:
    settings = config.orchestrator
    if settings.renew:
        with _blaming(config, "orchestrator.renew.password_file"):
            read_secret(settings.renew.password_file)
    elif settings.token_file:
        with _blaming(config, "orchestrator.token_file"):
            read_token(settings.token_file)
    mend = f"let {settings.cacert} be a readable PEM copy of Puppet's CA certificate"
    with _blaming(config, "orchestrator.cacert", mend):
        session = await stack.enter_async_context(open_session(settings.cacert))
    return Orchestrator(settings, session)


@contextmanager
def _blaming(config: Config, key: str, mend: str = "") -> Iterator[None]:
    """Report a failure as the fault of a config key. `mend` is for errors that carry none."""
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise config.error(key, f"{place}{error.strerror}; {mend}") from error
    except PlanrunnerError as error:
        raise config.error(key, error) from error


def _prepare_process() -> None:
    # Each run holds about eight descriptors, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    if sys.version_info < (3, 12) and sys.platform == "linux":
        with suppress(OSError):  # the default, a thread for each child, serves on old kernels
            os.close(os.pidfd_open(os.getpid()))
            watcher = asyncio.PidfdChildWatcher()
            watcher.attach_loop(asyncio.get_running_loop())
            asyncio.set_child_watcher(watcher)
