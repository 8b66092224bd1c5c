"""A worker: it claims runs, keeps its lease, and passes on orders to the runs that it has."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import structlog
from sqlalchemy import Connection

from planrunner import __version__
from planrunner.bolt.confinement import Confinement
from planrunner.bolt.warm import FOLDER_PREFIX
from planrunner.context import require_space
from planrunner.db import clock
from planrunner.db.database import Database
from planrunner.db.wakeups import Wakeup
from planrunner.deploys import publisher
from planrunner.deploys.signature_reader import SignatureReader
from planrunner.deploys.signatures import unreadable_revisions
from planrunner.errors import PlanrunnerError, UnavailableError
from planrunner.model import Claim, Priority, Wait
from planrunner.policy.queue import FreeSlots, reserved_slots
from planrunner.runs import lifecycle, recovery, releases
from planrunner.runs.approvals import vet
from planrunner.runs.cancel import cancelled
from planrunner.runtime.folders import remove_folder
from planrunner.runtime.host_memory import available_mb
from planrunner.runtime.loops import repeating
from planrunner.store import journals, queue, runs, workers
from planrunner.worker import background
from planrunner.worker.outages import OutageLog
from planrunner.worker.supervisor import Supervisor, WorkerParts

log = structlog.get_logger()

_CLAIM_INTERVAL = 0.1
_CLEANUP_INTERVAL = 2.0
_ORDERS_INTERVAL = 0.25
_OUTAGE_INTERVAL = 3.0
_PARK_INTERVAL = 0.5
_PE_INTERVAL = 15.0
_STARTING_AT_ONCE = 2 * (os.cpu_count() or 1) + 2
_MORE_IF_WARM = 6  # a warm start is short, and runs that are claimed together share that work
_VET_AGAIN_AFTER = 5.0
_MB_FOR_A_START = 100

HEARTBEAT_INTERVAL = workers.LEASE / 5

_WARM_UP_FOLDERS_LAST = 600


class Worker:
    """Claims queued runs, and starts a Supervisor for each."""

    def __init__(self, parts: WorkerParts, code: publisher.Publisher) -> None:
        context = parts.context
        self._id = parts.worker
        self._database = context.database
        self._limits = context.limits
        self._queue = context.queue
        self._parts = parts
        self._publisher = code
        self._reader = (
            SignatureReader(context, parts.launcher) if context.code.check_plans else None
        )
        status = workers.WorkerStatus(
            capacity=self._limits.max_running,
            protected=context.protected,
            release=__version__,
            unconfined=Confinement.here(context.config).why_not,
            token_renews=context.config.orchestrator.renew is not None,
        ).model_copy(update=self._abilities())
        self._heartbeat = Heartbeat(self._database, self._id, status, context.config.heartbeat_file)
        self._outage_log = OutageLog(self._database, self._id)
        self._vet_again_at = 0.0
        self._claiming = asyncio.Lock()
        self._may_claim = self._database.wakeups.listener(Wakeup.QUEUE)
        self._supervisors: dict[str, Supervisor] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Work while the block lasts. Leaving it waits for the runs that are under way."""
        parts, wakeups = self._parts, self._database.wakeups
        await self._heartbeat.send_patiently()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._heartbeat.retire)
            await stack.enter_async_context(parts.gateway.listening())
            await stack.enter_async_context(
                background.running(parts.context, self.is_leader, self._publisher, self._reader)
            )
            for loop in (
                repeating(self._heartbeat.send, HEARTBEAT_INTERVAL),
                repeating(self._heartbeat.touch_file, HEARTBEAT_INTERVAL),
                repeating(self._remove_old_folders, _CLEANUP_INTERVAL),
                repeating(self._prepare, 1),
                repeating(self._watch_pe, _PE_INTERVAL),
                repeating(self._report_outage, _OUTAGE_INTERVAL),
                repeating(self._follow_orders, _ORDERS_INTERVAL, wakeups.listener(Wakeup.ORDERS)),
                repeating(self._claim, _CLAIM_INTERVAL, self._may_claim),
            ):
                await stack.enter_async_context(loop)
            stack.push_async_callback(self.drain)
            log.info("worker_started", worker=self._id, max_running=self._limits.max_running)
            yield

    @property
    def draining(self) -> bool:
        return self._heartbeat.status.draining

    async def is_leader(self) -> bool:
        return self._heartbeat.is_leader

    async def claim_address(self, address: str) -> None:
        """Tell other workers that this process serves the API there, or waits to."""
        if self._heartbeat.status.address != address:
            self._heartbeat.set(address=address)
            await self._heartbeat.send_patiently()

    async def drain(self) -> None:
        """Claim nothing more, and return when this worker's runs have ended or are parked."""
        async with self._claiming:
            with suppress(UnavailableError):  # the next heartbeat will tell the others
                await self._heartbeat.update(draining=True)
        if self._tasks:
            hint = "SIGINT, or Ctrl-C, now cancels them"
            timeout = self._limits.drain_timeout
            log.info("worker_draining", running=len(self._tasks), drain_timeout=timeout, hint=hint)
            await asyncio.wait(self._tasks, timeout=timeout)
        if self._tasks:
            async with repeating(self._park, _PARK_INTERVAL):
                await asyncio.wait(self._tasks)

    async def _park(self) -> None:
        """Park the runs that can be recovered. Others may come to be, or end by themselves."""
        if await self._database.read(releases.any_older_worker):
            raise PlanrunnerError("no run is parked while a worker of release 0.1.0 is alive")
        for supervisor in self._supervisors.values():
            supervisor.park()

    def cancel_runs(self) -> None:
        """Claim nothing more, and cancel every run that is under way."""
        self._heartbeat.set(draining=True)
        for supervisor in self._supervisors.values():
            supervisor.stop(cancelled("its worker was told to stop at once"))

    def _abilities(self) -> dict[str, object]:
        parts, limits = self._parts, self._limits
        wrappers = parts.context.policy.wrappers.values()
        urgent = any(wrapper.priority is Priority.URGENT for wrapper in wrappers)
        return {
            "reserved": reserved_slots(limits.reserved_urgent, limits.max_running, urgent),
            "guarded": parts.launcher.guarded,
            "pe_up": parts.pe.seems_up,
            "outage": parts.pe.outage,
        }

    async def _prepare(self) -> None:
        try:
            await self._parts.launcher.prepare()
        finally:
            changes = self._abilities()
            if time.monotonic() > self._vet_again_at:
                changes |= {"unverified": [], "unreadable": []}
            await self._heartbeat.update(**changes)

    async def _watch_pe(self) -> None:
        """Learn of an outage, or of a token's end, before a run needs PE."""
        pe, rbac = self._parts.pe, self._parts.context.rbac
        await pe.why_unavailable()
        if rbac:
            await self._heartbeat.update(token_expires_at=await rbac.own_token_expiry())

    async def _report_outage(self) -> None:
        """Probe PE often while plans run or it is down, and tell the service and the runs' logs."""
        pe = self._parts.pe
        if self._supervisors or not pe.seems_up:
            await pe.why_unavailable()
        await self._heartbeat.update(pe_up=pe.seems_up, outage=pe.outage)
        await self._outage_log.update(pe.outage, with_rollouts=self._heartbeat.is_leader)

    async def _claim(self) -> None:
        """Take as many runs as there is room for: first the interrupted, and then the queued."""
        heartbeat = self._heartbeat
        interrupted, queued = await self._database.read(_waiting_runs)
        if self.draining or not (interrupted or queued):
            return await heartbeat.update(paused=None)
        paused = await self._reason_not_to_claim()
        await heartbeat.update(paused=paused)
        if paused is None or paused.kind == "orchestrator":  # a running plan waits out an outage
            await self._recover(interrupted)
        if queued and not paused:
            await self._start_queued()
        return None

    async def _recover(self, interrupted: Collection[journals.Interrupted]) -> None:
        # A run's earlier Bolt may still be winding down here.
        wanted = [run for run in interrupted if run.run_id not in self._supervisors]
        untried = {run.revision for run in wanted}.difference(self._heartbeat.status.unreadable)
        unreadable = await unreadable_revisions(self._parts.context, untried)
        await self._hold_back(unreadable=unreadable)
        wanted = [run for run in wanted if run.revision in untried - unreadable]
        async with self._claiming:
            slots = self._free_slots()
            able = self._parts.launcher.guarded and not self.draining
            if able and any(slots.fits(run.lane) for run in wanted):
                ids = {run.run_id for run in wanted}
                for claim in await self._database.write_confirmed(self._take_over, slots, ids):
                    self._start(claim)

    async def _start_queued(self) -> None:
        """Start queued runs, once their rights are checked again."""
        slots = self._free_slots()
        if slots.total <= 0:
            return None
        began = time.monotonic()
        # Looked at without the write lock first: a queue may stay blocked for hours.
        if not (next_runs := await self._database.read(self._queue.next_runs, slots)):
            return await asyncio.sleep(min(4 * (time.monotonic() - began), 1))
        if await self._parts.pe.why_unavailable(within=0):
            return None
        vetted, unverified, unreadable = await vet(self._parts.context, next_runs)
        await self._hold_back(unverified, unreadable)
        async with self._claiming:
            if vetted and not self.draining:
                for claim in await self._database.write_confirmed(self._take, slots, vetted):
                    self._start(claim)
                    self._may_claim.set()
        return None

    async def _hold_back(
        self, unverified: Collection[str] = (), unreadable: Collection[str] = ()
    ) -> None:
        """Leave the runs of these requesters, and of these revisions, waiting for a while."""
        if unverified or unreadable:
            status = self._heartbeat.status
            self._vet_again_at = time.monotonic() + _VET_AGAIN_AFTER
            await self._heartbeat.update(
                unverified=sorted({*unverified, *status.unverified}),
                unreadable=sorted({*unreadable, *status.unreadable}),
            )

    def _take(self, conn: Connection, slots: FreeSlots, vetted: set[str]) -> list[Claim]:
        if self._lease_is_ending(conn):
            return []
        warm = self._parts.launcher.guarded
        return lifecycle.claim(conn, self._queue, self._id, slots, vetted, warm=warm)

    def _take_over(self, conn: Connection, slots: FreeSlots, among: set[str]) -> list[Claim]:
        return [] if self._lease_is_ending(conn) else recovery.recover(conn, self._id, slots, among)

    def _lease_is_ending(self, conn: Connection) -> bool:
        """Runs that it took now could be taken from it at once."""
        return workers.lease_left(conn, self._id) < HEARTBEAT_INTERVAL

    def _free_slots(self) -> FreeSlots:
        status, supervisors = self._heartbeat.status, self._supervisors.values()
        urgent = len([each for each in supervisors if each.claim.terms.priority is Priority.URGENT])
        slots = FreeSlots.of(status.capacity, status.reserved, len(supervisors), urgent)
        at_once = _STARTING_AT_ONCE + (_MORE_IF_WARM if self._parts.launcher.guarded else 0)
        fitting = max(1, self._spare_mb() / _MB_FOR_A_START)
        return slots._replace(
            total=int(min(slots.total, at_once - self._count_starting(), fitting))
        )

    def _spare_mb(self) -> float:
        """Return the memory above the limit's floor, once the starting runs have had theirs."""
        promised = self._count_starting() * _MB_FOR_A_START
        return available_mb() - promised - self._limits.min_free_memory_mb

    def _count_starting(self) -> int:
        return len([each for each in self._supervisors.values() if each.starting])

    async def _reason_not_to_claim(self) -> Wait | None:
        try:
            require_space(self._parts.context.config)
            await self._parts.launcher.prepare()
        except UnavailableError as error:
            return Wait(kind="disk", detail=str(error))
        except (PlanrunnerError, OSError) as error:
            return Wait(kind="worker", detail=f"the worker cannot start Bolt: {error}")
        pe = self._parts.pe
        if not pe.seems_up and await pe.why_unavailable():
            return pe.outage
        if self._spare_mb() < 0:
            least = self._limits.min_free_memory_mb
            return Wait(kind="memory", detail=f"the worker has less than {least} MiB free")
        return None

    def _start(self, claim: Claim) -> None:
        self._supervisors[claim.id] = Supervisor(claim, self._parts, self._may_claim.set)
        task = asyncio.create_task(self._supervise(claim.id))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _supervise(self, run_id: str) -> None:
        try:
            await self._supervisors[run_id].run()
        except Exception:
            log.exception("verdict_not_recorded", run_id=run_id)
        finally:
            del self._supervisors[run_id]

    async def _follow_orders(self) -> None:
        """Stop the runs that the database says are cancelled, or no longer ours."""
        async with self._claiming:
            supervised = dict(self._supervisors)
            held = await self._database.read_urgently(runs.held_by, self._id)
        for run_id, supervisor in supervised.items():
            if run_id in held:
                supervisor.follow(held[run_id])
            else:
                standing = await self._database.read_urgently(runs.standing, supervisor.claim)
                supervisor.give_way(standing)
        # Ours by the database, but without a supervisor: its claim or its verdict went astray.
        for run_id in held.keys() - supervised.keys():
            await self._database.write(self._let_go, run_id)

    def _let_go(self, conn: Connection, run_id: str) -> None:
        if run_id in runs.held_by(conn, self._id):
            recover_by = clock.now(conn) + self._limits.recover_within
            recovery.interrupt(conn, run_id, "its worker lost track of it", recover_by)

    async def _remove_old_folders(self) -> None:
        await remove_old_folders(self._database, self._parts.context.config.runs_dir)


def _waiting_runs(conn: Connection) -> tuple[list[journals.Interrupted], bool]:
    """Return the interrupted runs, and whether any run is queued."""
    return journals.interrupted(conn), bool(queue.lane_sizes(conn))


def new_worker_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


class Heartbeat:
    """Renews a worker's lease, and tells the rest of the service its status."""

    def __init__(
        self, database: Database, worker: str, status: workers.WorkerStatus, file: Path
    ) -> None:
        self.status = status
        self.is_leader = False
        """Whether the background work was this worker's at its last heartbeat."""
        self._database = database
        self._worker = worker
        self._file = file

    def set(self, **changes: object) -> None:
        """Change the status, for the next heartbeat to send."""
        self.status = self.status.model_copy(update=changes)

    async def update(self, **changes: object) -> None:
        """Change the status, and send it now if it differs."""
        before = self.status
        self.set(**changes)
        if self.status != before:
            await self.send()

    async def send(self) -> None:
        try:
            self.is_leader = await self._database.write_urgently(
                workers.heartbeat, self._worker, self.status
            )
        except UnavailableError:
            self.is_leader = False  # another may have taken over by the time that we are back
            raise

    async def send_patiently(self) -> None:
        """Send the status, however long the database is locked or away."""
        self.is_leader = await self._database.write_with_retry(
            workers.heartbeat, self._worker, self.status
        )

    async def touch_file(self) -> None:
        """Show `planrunner alive` that the worker runs, even while the database is away."""
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.touch()

    async def retire(self) -> None:
        """Give the lease up."""
        with suppress(UnavailableError):  # then it runs out
            await self._database.write(workers.retire, self._worker)


async def remove_old_folders(database: Database, runs_dir: Path) -> None:
    """Remove the run folders that a killed worker left."""
    # In this order, the run of every folder that is listed was claimed before the reading.
    folders = await asyncio.to_thread(_left_over, runs_dir)
    running = await database.read(runs.running) if folders else {}
    for folder in folders:
        if folder.stem not in running:  # a recovered run's has a number after a dot
            await asyncio.to_thread(remove_folder, folder, ignore_errors=True)


def _left_over(runs_dir: Path) -> list[Path]:
    """List the folders that no warm-up or `plan show` can be using."""

    def warming(folder: Path) -> bool:
        with suppress(FileNotFoundError):
            return time.time() - folder.stat().st_mtime < _WARM_UP_FOLDERS_LAST
        return True

    return [f for f in runs_dir.glob("*") if not (f.name.startswith(FOLDER_PREFIX) and warming(f))]
