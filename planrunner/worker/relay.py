"""One run's side of the gateway: each call that Bolt makes, checked, recorded and passed to PE."""

import asyncio
from contextlib import suppress
from typing import Any

import structlog

from planrunner.errors import ForbiddenError, NotFoundError, UnavailableError, some_of
from planrunner.model import Claim, JobState, Outcome, State, Verdict
from planrunner.pe.https import NoAnswerError, NotSentError, PeError, PeRefusedError
from planrunner.pe.orchestrator import Orchestrator, job_state, node_outcomes
from planrunner.policy.masking import Masker
from planrunner.policy.scope import require_nodes, require_task
from planrunner.worker import calls
from planrunner.worker.ledger import Ledger
from planrunner.worker.runlog import RunLog

log = structlog.get_logger()

_WIND_DOWN = 20.0
"""Seconds that PE gets for each call after Bolt has gone. A run has to end even if PE hangs."""


class Relay:
    """Its calls raise RefusedError or PeError."""

    def __init__(
        self, claim: Claim, pe: Orchestrator, ledger: Ledger, run_log: RunLog, masker: Masker
    ) -> None:
        self.run_id = claim.id
        self.stopping = asyncio.Event()
        self._claim = claim
        self._pe = pe
        self._ledger = ledger
        self._log = run_log
        self._masker = masker
        self._plan_jobs: dict[str, bool] = {}  # whether each is still open
        self._numbers: dict[str, int] = {}  # the ledger's number for each of PE's jobs
        self._last_poll: dict[str, Any] = {}

    async def plan_start(self, call: calls.PlanStart) -> Any:
        call.params = self._masker.value(call.params)
        reply = await self._pe.post("command/plan_start", call.model_dump(exclude_unset=True))
        self._plan_jobs[_name_in(reply)] = True
        return reply

    async def plan_finish(self, call: calls.PlanFinish) -> Any:
        self._require_plan_job(call.plan_job)
        call.result = self._masker.value(call.result)
        reply = await self._pe.post("command/plan_finish", call.model_dump())
        self._plan_jobs[call.plan_job] = False
        return reply

    async def inventory(self, call: calls.Nodes) -> Any:
        require_nodes(self._claim.terms, call.nodes)
        return await self._pe.post("inventory", call.model_dump())

    async def task(self, call: calls.Task) -> Any:
        number = await self._admit(call)
        body = call.model_dump(exclude_unset=True) | {"environment": self._claim.environment}
        if call.description:
            body["description"] = self._masker.text(call.description)
        try:
            reply = await self._pe.post(f"command/{'plan_task' if call.plan_job else 'task'}", body)
            pe_job = _name_in(reply.get("job") if isinstance(reply, dict) else None)
        except (PeRefusedError, NotSentError) as error:
            await self._ledger.refused(number)
            await self._log.note(f"PE did not take task {call.task}: {error}")
            raise
        except NoAnswerError as error:
            await self._ledger.progress(number, JobState.UNKNOWN, {})
            await self._log.note(f"task {call.task} may or may not have started: {error}")
            raise
        self._numbers[pe_job] = number
        log.info("job_sent", task=call.task, pe_job=pe_job, nodes=len(call.scope.nodes))
        await self._ledger.sent(number, pe_job)
        return reply

    async def poll(self, pe_job: str) -> Any:
        """Relay a poll. Bolt asks about nodes only at the end, so ask when their counts move."""
        number = self._number(pe_job)
        details = await self._pe.get(f"jobs/{pe_job}")
        before, self._last_poll[pe_job] = self._last_poll.get(pe_job, {}), details
        if job_state(details) is JobState.RUNNING and _ended_nodes(details) != _ended_nodes(before):
            with suppress(PeError):  # progress is a courtesy; the job's end is not
                nodes = await self._pe.get(f"jobs/{pe_job}/nodes", patient=False)
                await self._ledger.progress(number, JobState.RUNNING, node_outcomes(nodes))
        return details

    async def report(self, pe_job: str) -> Any:
        self._number(pe_job)
        return await self._pe.get(f"jobs/{pe_job}/report")

    async def nodes(self, pe_job: str) -> Any:
        number = self._number(pe_job)
        nodes = await self._pe.get(f"jobs/{pe_job}/nodes")
        state = job_state(self._last_poll.pop(pe_job, {}))
        await self._ledger.progress(number, state, node_outcomes(nodes))
        return nodes

    async def stop_jobs(self) -> None:
        """Stop whatever Bolt left running in PE, and record what is known of it."""
        left = [
            job for job, n in self._numbers.items() if self._ledger[n].state is JobState.RUNNING
        ]
        await asyncio.gather(*map(self._stop, left))
        await self._ledger.save()
        doubtful = (Outcome.RUNNING, Outcome.UNKNOWN)
        if busy := [node for node, now in self._ledger.outcomes.items() if now in doubtful]:
            await self._log.note(f"these nodes may still be busy: {some_of(busy, 20)}")

    async def finish_plan_jobs(self, verdict: Verdict) -> None:
        """Close the plan jobs that Bolt left open, which PE would show as running for ever."""
        ending = {
            "result": verdict.error.model_dump() if verdict.error else "",
            "status": "success" if verdict.state in (State.SUCCEEDED, State.PARTIAL) else "failure",
        }
        try:
            async with asyncio.timeout(_WIND_DOWN):
                for plan_job in [name for name, is_open in self._plan_jobs.items() if is_open]:
                    with suppress(PeRefusedError):  # a restart of PE has closed it already
                        await self._pe.post("command/plan_finish", {"plan_job": plan_job, **ending})
        except (PeError, TimeoutError) as error:
            log.warning("plan_job_left_open", error=str(error))

    async def _admit(self, call: calls.Task) -> int:
        await self._log.flush()  # so that a step's own line comes before its nodes' progress
        try:
            if call.plan_job is not None:
                self._require_plan_job(call.plan_job)
            require_task(self._claim.terms, call.task)
            require_nodes(self._claim.terms, call.scope.nodes, self._ledger.touched)
        except ForbiddenError as error:
            await self._log.note(f"refused task {call.task}: {error}")
            raise
        number = await self._ledger.intend(call.task, call.plan_job, call.scope.nodes)
        if number is None:
            # The run is about to be stopped. Answering now would let Bolt call that a failure.
            await self.stopping.wait()
        elif self.stopping.is_set():
            await self._ledger.refused(number)
        else:
            return number
        raise UnavailableError("run-stopped", "the run is being stopped")

    async def _stop(self, pe_job: str) -> None:
        state, outcomes, failure = JobState.UNKNOWN, {}, None
        try:
            async with asyncio.timeout(_WIND_DOWN):
                state = job_state(await self._pe.get(f"jobs/{pe_job}"))
                if state is JobState.RUNNING:
                    state = JobState.UNKNOWN
                    await self._pe.post("command/stop", {"job": pe_job})
                    state = JobState.STOPPED
                outcomes = node_outcomes(await self._pe.get(f"jobs/{pe_job}/nodes"))
        except (PeError, TimeoutError) as error:
            failure = str(error) or "PE did not answer"
        await self._ledger.progress(self._numbers[pe_job], state, outcomes)
        if state is JobState.UNKNOWN:
            await self._log.note(f"cannot stop PE job {pe_job}, so stop it in PE: {failure}")

    def _number(self, pe_job: str) -> int:
        if pe_job not in self._numbers:
            raise NotFoundError("unknown-job", "that job is not one of this run's")
        return self._numbers[pe_job]

    def _require_plan_job(self, plan_job: str) -> None:
        if plan_job not in self._plan_jobs:
            raise ForbiddenError("unknown-plan-job", "that plan job is not one of this run's")


def _name_in(reply: Any) -> str:
    if not isinstance(reply, dict) or "name" not in reply:
        raise NoAnswerError("PE's reply does not name the job")
    return str(reply["name"])


def _ended_nodes(details: Any) -> int:
    counts = details.get("node_states") or {}
    return sum(counts.get(state, 0) for state in ("finished", "failed", "errored", "skipped"))
