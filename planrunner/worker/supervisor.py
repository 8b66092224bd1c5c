"""One claimed run, from its launch to its recorded end."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import structlog
from sqlalchemy import Connection

from planrunner.bolt.launcher import BoltProcess, Exit, Launch, Launcher
from planrunner.code.revisions import Revisions
from planrunner.errors import PlanrunnerError
from planrunner.model import Claim, PlanInput, Verdict
from planrunner.pe.orchestrator import Orchestrator
from planrunner.policy.masking import Masker
from planrunner.store import queue
from planrunner.store.database import Database
from planrunner.store.vault import Vault
from planrunner.worker.gateway import Gateway
from planrunner.worker.ledger import Ledger
from planrunner.worker.relay import Relay
from planrunner.worker.runlog import RunLog
from planrunner.worker.verdict import failure, judge, timed_out

log = structlog.get_logger()


@dataclass(frozen=True)
class Equipment:
    """What all of a worker's runs share."""

    worker: str
    database: Database
    vault: Vault
    revisions: Revisions
    runs_dir: Path
    launcher: Launcher
    gateway: Gateway
    pe: Orchestrator


class Supervisor:
    def __init__(self, claim: Claim, equipment: Equipment) -> None:
        self._claim = claim
        self._equipment = equipment
        self._stop: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()

    def stop(self, verdict: Verdict) -> None:
        """End the run with this verdict, unless Bolt has already ended. The first call counts."""
        if not self._stop.done():
            self._stop.set_result(verdict)

    async def run(self) -> None:
        claim = self._claim
        structlog.contextvars.bind_contextvars(run_id=claim.id)
        log.info("run_started", plan=claim.terms.plan, revision=claim.revision)
        try:
            verdict = await self._execute()
        except PlanrunnerError as error:
            verdict = failure("cannot-run", str(error))
        except Exception:
            log.exception("supervisor_failed")
            verdict = failure("internal-error", "the worker failed; its log has the cause")
        await self._equipment.database.insist(self._record, verdict)
        log.info("run_finished", state=verdict.state, error=verdict.error and verdict.error.kind)

    async def _execute(self) -> Verdict:
        claim, equipment = self._claim, self._equipment
        plan_input = equipment.vault.unseal(claim.sealed_input)
        masker = Masker(plan_input.secrets)
        run_log = RunLog(equipment.database, claim.id, masker)
        ledger = Ledger(equipment.database, claim.id, equipment.worker)
        relay = Relay(claim, equipment.pe, ledger, run_log, masker)
        try:
            async with (
                equipment.gateway.admitting(relay) as token,
                equipment.launcher.start(self._launch(plan_input, token)) as bolt,
                run_log.following(bolt.read_log),
            ):
                ending = await self._wait(bolt, relay)
        finally:
            await relay.stop_jobs()
        verdict = judge(ending, ledger.outcomes, masker) if isinstance(ending, Exit) else ending
        await relay.finish_plan_jobs(verdict)
        return verdict

    def _launch(self, plan_input: PlanInput, token: str) -> Launch:
        claim, equipment = self._claim, self._equipment
        revision = equipment.revisions.open(claim.revision)
        return Launch(
            plan=claim.terms.plan,
            params=plan_input.params,
            folder=equipment.runs_dir / claim.id,
            modulepath=revision.modulepath,
            hiera_config=revision.hiera_config,
            environment=claim.environment,
            gateway_url=equipment.gateway.url,
            gateway_token=token,
            timeout=claim.terms.timeout,
        )

    async def _wait(self, bolt: BoltProcess, relay: Relay) -> Exit | Verdict:
        """Return how Bolt ended, or else why it was stopped."""
        timeout = self._claim.terms.timeout
        exited = asyncio.create_task(bolt.wait())
        either: list[asyncio.Future[Exit] | asyncio.Future[Verdict]] = [exited, self._stop]
        try:
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if exited.done():
                return exited.result()
            self.stop(timed_out(timeout))
            return self._stop.result()
        finally:
            exited.cancel()
            relay.stopping.set()
            await bolt.stop()

    def _record(self, conn: Connection, verdict: Verdict) -> None:
        if not queue.finish(conn, self._claim.id, verdict):
            queue.attach_late(conn, self._claim.id, verdict)
