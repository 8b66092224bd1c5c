"""What ended runs have left in PE: jobs to stop and to watch to their end, and open plan jobs.

It is all in the database, so it is done even if the run's worker died, or PE was down at the time.
"""

import asyncio
import time
from collections.abc import Awaitable, Hashable

import structlog
from sqlalchemy import Connection

from planrunner.errors import some_of
from planrunner.model import Job, Verdict
from planrunner.pe.https import PeError, PeRefusedError
from planrunner.pe.orchestrator import Orchestrator, job_tag
from planrunner.pe.stopping import finish_plan_job, stop_job
from planrunner.store import events, history, jobs, locks, plan_jobs
from planrunner.store.database import Database

log = structlog.get_logger()

PAUSE = 0.5
_SEARCH_FOR = 60.0
_ROUND_LIMIT = 60.0


class Aftercare:
    def __init__(self, database: Database, pe: Orchestrator) -> None:
        self._database = database
        self._pe = pe
        self._next_look: dict[Hashable, float] = {}

    async def step(self) -> None:
        strays, left_open = await self._database.read(_left)
        # A new order to force changes the key, and so is acted on at once.
        by_key: dict[Hashable, jobs.Stray] = {(s.run_id, s.job.number, s.force): s for s in strays}
        wanted = {*by_key, *left_open}
        self._next_look = {key: self._next_look.get(key, 0) for key in wanted}
        due = {key for key, moment in self._next_look.items() if moment <= time.monotonic()}
        if not due or await self._pe.trouble():
            return
        looks = [
            # A search lists many jobs, so it is repeated only at the slowest pace.
            self._try(
                key, stray.run_id, stray.since if stray.job.pe_job else 0, self._settle(stray)
            )
            for key, stray in by_key.items()
            if key in due
        ]
        await asyncio.gather(*looks)
        closings = [
            self._try(key, key.run_id, 0, self._close(key)) for key in left_open if key in due
        ]
        await asyncio.gather(*closings)

    async def _try(self, key: Hashable, run_id: str, since: float, work: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(_ROUND_LIMIT):
                await work
        except (PeError, TimeoutError) as error:
            log.warning("aftercare_delayed", run_id=run_id, error=str(error) or "PE is slow")
        self._next_look[key] = time.monotonic() + self._pe.poll_pause(time.time() - since)

    async def _settle(self, stray: jobs.Stray) -> None:
        run_id, job = stray.run_id, stray.job

        async def record(news: Job) -> None:
            if news != stray.job:
                await self._database.write(_record, run_id, news)

        async def note(text: str) -> None:
            await self._database.write(events.append_log, run_id, events.note(text))

        async def give_up() -> None:
            await note(f"cannot find job {job.number} in PE; it may be running, so check its nodes")
            await self._database.write(jobs.give_up, run_id, job.number)

        try:
            if job.pe_job is None:  # its reply was lost, or its worker died while sending it
                found = await self._pe.find_job(job_tag(run_id, job.number), stray.sent_at)
                if found is None:
                    return await give_up() if time.time() - stray.since > _SEARCH_FOR else None
                await record(job := job.model_copy(update={"pe_job": found}))
            await stop_job(self._pe, job, force=stray.force, record=record, note=note)
        except PeRefusedError as error:
            if error.passing or (job.pe_job and error.status != 404):
                raise
            await give_up()

    async def _close(self, left: plan_jobs.LeftOpen) -> None:
        run = await self._database.read(history.get, left.run_id)
        verdict = Verdict(state=run.state, result=run.result, error=run.error)
        await finish_plan_job(self._pe, left.name, verdict)
        await self._database.write(plan_jobs.close, *left)


def _left(conn: Connection) -> tuple[list[jobs.Stray], list[plan_jobs.LeftOpen]]:
    return jobs.strays(conn), plan_jobs.left_open(conn)


def _record(conn: Connection, run_id: str, job: Job) -> None:
    if settled := jobs.record_late(conn, run_id, job):
        news = some_of((f"{node} is {outcome}" for node, outcome in settled.items()), 20)
        events.append_log(conn, run_id, events.note(f"after the run's end, PE reports: {news}"))
    locks.release_idle(conn, run_id)
