"""A worker: it claims runs, keeps its lease, and takes its turn at the background work."""

import asyncio
import os
import secrets
import shutil
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import structlog

from planrunner.periodic import repeating
from planrunner.runs import reap
from planrunner.runs.cancel import cancelled, cancelled_by
from planrunner.store import queue, workers
from planrunner.worker import publisher
from planrunner.worker.supervisor import Equipment, Supervisor

log = structlog.get_logger()

_TICK = 0.1
_HEARTBEAT = workers.LEASE / 5
_CLAIMS_PER_TICK = 10


def new_worker_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


class Worker:
    def __init__(self, equipment: Equipment, code: publisher.Publisher, max_running: int) -> None:
        self._id = equipment.worker
        self._database = equipment.database
        self._equipment = equipment
        self._publisher = code
        self._reaper = reap.Reaper(equipment.database)
        self._capacity = max_running
        self._leads = False
        self._claiming = asyncio.Lock()
        self._supervisors: dict[str, Supervisor] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Work while the block lasts. Leaving it waits for the runs that are under way."""
        await self._heartbeat()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._database.write, workers.retire, self._id)
            await stack.enter_async_context(self._equipment.gateway.listening())
            for step, pause in (
                (self._heartbeat, _HEARTBEAT),
                (self._publish, publisher.PAUSE),
                (self._reap, reap.PAUSE),
                (self._tick, _TICK),
            ):
                await stack.enter_async_context(repeating(step, pause))
            stack.push_async_callback(self.drain)
            log.info("worker_started", worker=self._id, max_running=self._capacity)
            yield

    async def drain(self) -> None:
        """Claim nothing more, and return when this worker's runs have ended."""
        async with self._claiming:
            self._capacity = 0
        if self._tasks:
            log.info(
                "worker_draining", running=len(self._tasks), hint="a second signal cancels them"
            )
            await asyncio.wait(self._tasks)

    def cancel_runs(self) -> None:
        self._capacity = 0
        for supervisor in self._supervisors.values():
            supervisor.stop(cancelled("its worker was told to stop at once"))

    async def _heartbeat(self) -> None:
        self._leads = await self._database.write(workers.heartbeat, self._id)

    async def _tick(self) -> None:
        await self._obey()
        async with self._claiming:
            room = min(self._capacity - len(self._supervisors), _CLAIMS_PER_TICK)
            if room > 0 and await self._database.read(queue.has_queued):
                for claim in await self._database.write(queue.claim, self._id, room):
                    self._supervisors[claim.id] = Supervisor(claim, self._equipment)
                    task = asyncio.create_task(self._supervise(claim.id))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)

    async def _obey(self) -> None:
        """Stop the runs that the database says are cancelled, or no longer ours."""
        supervised = dict(self._supervisors)
        held = await self._database.read(queue.held_by, self._id)
        for run_id, supervisor in supervised.items():
            if run_id not in held:
                supervisor.stop(reap.LOST)
            elif user := held[run_id]:
                supervisor.stop(cancelled_by(user))
        # Ours by the database, but without a supervisor: its claim or its verdict went astray.
        for run_id in held.keys() - supervised.keys():
            await self._database.write(queue.finish, run_id, reap.LOST)

    async def _supervise(self, run_id: str) -> None:
        try:
            await self._supervisors[run_id].run()
        except Exception:
            log.exception("verdict_not_recorded", run_id=run_id)
        finally:
            del self._supervisors[run_id]

    async def _publish(self) -> None:
        if self._leads:
            await self._publisher.step()
        else:
            self._publisher.stand_down()

    async def _reap(self) -> None:
        """Reap, and remove the run folders that a killed worker left."""
        await self._reaper.step()
        if self._leads:
            folders = await asyncio.to_thread(list, self._equipment.runs_dir.glob("*"))
            running = await self._database.read(queue.running)
            for folder in folders:
                if folder.name not in running:
                    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
