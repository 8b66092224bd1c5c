"""One run's side of the gateway.

Bolt is told at once that its job has started, under a number of ours, while the job is checked,
held, sent and watched beside it. So a freeze or an outage ties up none of Bolt's five connections,
and PE is polled at our pace, not Bolt's.
"""

import asyncio
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import structlog

from planrunner.errors import ForbiddenError, NotFoundError, RefusedError, UnavailableError
from planrunner.model import Job, JobState, Outcome, Verdict
from planrunner.pe.https import PeError, PeRefusedError
from planrunner.pe.puppetdb import PuppetDb
from planrunner.pe.results import answers
from planrunner.policy.masking import Masker
from planrunner.policy.nodes import require_nodes, require_task
from planrunner.policy.steps import Answer
from planrunner.store import jobs
from planrunner.text.printable import printable
from planrunner.worker.gateway import calls
from planrunner.worker.gateway.cleanup import finish_plan_job, stop_job
from planrunner.worker.gateway.entries import CatalogEntry, JobEntry
from planrunner.worker.gateway.local import wait_until_free
from planrunner.worker.gateway.refusals import Refusal
from planrunner.worker.gateway.replay import DivergedError, Replay
from planrunner.worker.gateway.sender import JobSender, RunParts, as_error, watch
from planrunner.worker.gateway.steps import StepReader, inputs_of

log = structlog.get_logger()

_HOLD = 20.0
"""Seconds for which a poll is kept open, so that Bolt hears of a job's end at once."""
_BURST_WINDOW = 0.5
_MAX_WHY = 500
_WIND_DOWN = 10.0
"""Seconds that PE gets for each stage after Bolt has gone. The clean-up does whatever is left."""


class Relay:
    """Answers the calls of one run's Bolt. A RefusedError or PeError fails the plan's step."""

    def __init__(
        self,
        parts: RunParts,
        puppetdb: PuppetDb | None,
        masker: Masker,
        counted: Iterable[str],
        replay: Replay,
        plan_jobs: Sequence[str],
    ) -> None:
        """`counted` are the nodes that count towards `nodes.max` before the run touches any."""
        self.run_id = parts.claim.id
        self.steps = StepReader(parts.journal, masker)
        self.journal = parts.journal
        self.replay = replay
        self._unread_steps: set[int] = set()
        """Steps that failed for the plan although PE had their job, which may have passed."""
        self._long_polls = False
        self._parts = parts
        self._puppetdb = puppetdb
        self._masker = masker
        self._sender = JobSender(parts, plan_jobs)
        self._numbers = itertools.count(max(parts.journal.jobs, default=0) + 1)
        self._names = itertools.count(1)
        self._jobs: dict[str, asyncio.Task[Any]] = {}
        sent = [job for job in parts.journal.jobs.values() if job.state is not JobState.REFUSED]
        self._touched = {*counted, *(node for job in sent for node in job.nodes)}

    def allow_long_polls(self) -> None:
        """Keep polls open, since this Bolt has a connection for each of its parallel steps."""
        self._long_polls = True

    async def plan_start(self, call: calls.PlanStart) -> Any:
        """A `task:` wrapper gets no plan job, so PE lists its job as the task that it is."""
        if not self._parts.claim.terms.is_task:
            masked = call.model_copy(update={"params": self._masker.value(call.params)})
            self._sender.use_plan_job(masked.model_dump(exclude_unset=True))
        return {"name": self.run_id}

    async def plan_finish(self, call: None) -> Any:
        """PE is told by `finish_plan_jobs`, which also serves a Bolt that never gets this far."""
        return {"name": self.run_id}

    async def step_start(self, call: calls.StepStart) -> Any:
        self._keep_entries(call)
        return {"step": self.steps.start(call)}

    async def local_step(self, call: calls.LocalStep) -> Any:
        """Bolt waits for this answer before it runs a step on the worker's own host."""
        if not self._parts.claim.terms.local_steps:
            raise ForbiddenError("leaves-pcp", "the wrapper does not say local_steps: true")
        await self.replay.ended()
        await wait_until_free(self._parts)
        self._require_going()
        self.steps.start_local(call)
        await self.journal.give_up("the plan ran a step on localhost")
        await wait_until_free(self._parts)  # now that no other Bolt can be given the run
        return {}

    async def step_end(self, call: calls.StepEnd) -> Any:
        if not self._sender.halted:  # or else its errors are only the gateway's refusals
            self.steps.end(call)
        return {}

    async def plan_end(self, call: calls.PlanEnd) -> Any:
        self.steps.end_plan(call)
        return {}

    async def earlier_entries(self, call: None) -> Any:
        return {"entries": [vars(entry) for entry in self.replay.plan]}

    async def entries(self, call: calls.Entries) -> Any:
        self._keep_entries(call)
        self.journal.save_soon()
        return {}

    async def replayed(self, call: None) -> Any:
        if self._parts.claim.replays and not self.journal.jobs:
            await self._parts.log.read_all()
            self._parts.log.note(
                "the replay ends here; the next step goes only to its failed nodes"
            )
        self.replay.end()
        return {}

    async def diverged(self, call: calls.Why) -> Any:
        self._diverge(call.why)
        return {}

    async def unrecoverable(self, call: calls.Why) -> Any:
        """The plan waits for this answer before it does what a replay could repeat."""
        self._require_going()
        await self.journal.give_up(self._shown(call.why))
        return {}

    async def catalog(self, call: calls.Compile) -> Any:
        return {"value": self.replay.catalog(call.step, call.target)}

    async def compiling(self, call: calls.Compiling) -> Any:
        """The same for the compile of a catalog, which is safe again once its end is journalled."""
        self._require_going()
        why = f"an apply is compiling with {call.function}, which is not known to be pure"
        self.journal.recorder.begin_unsafe_compile((call.step, call.target), self._shown(why))
        await self.journal.confirm()
        return {}

    async def compiled(self, call: calls.Compiled) -> Any:
        self._require_going()
        self.journal.keep(CatalogEntry(call.step, call.target, call.node, call.value))
        self.journal.recorder.end_compile((call.step, call.target))
        self.journal.save_soon()
        return {}

    async def inventory(self, call: calls.Nodes) -> Any:
        try:
            require_nodes(self._parts.claim.terms, call.nodes)
            reply = await self._parts.pe.ask("inventory", call.model_dump())
        except (ForbiddenError, PeError) as error:
            self.steps.could_not_look(call.nodes, as_error(error))
            raise
        self.steps.looked(call.nodes, reply)
        return reply

    async def query(self, call: calls.Query) -> Any:
        if self._puppetdb is None:
            raise NotFoundError("no-puppetdb", "planrunner's config has no puppetdb.url")
        return await self._puppetdb.query(call.entity, call.query)

    async def task(self, call: calls.Task) -> Any:
        """Serve a job from the journal, or by taking up its job in PE, or else by sending it."""
        self._require_going()
        step, inputs = self.steps.step_of(call), inputs_of(call)
        try:
            earlier = self.replay.take(step, call.scope.nodes)
        except DivergedError as error:
            self._diverge(str(error))
            raise UnavailableError("run-stopped", "the run is being stopped") from error
        for entry in earlier.answered:
            self._hear_again(entry, inputs)
        job = earlier.job and self.journal.jobs[earlier.job.number]
        if earlier.nodes and not (job and job.pe_job):
            await self.replay.ended()
            self._require_going()
            job = Job(
                number=job.number if job else next(self._numbers),
                task=call.task,
                state=JobState.SENDING,
                nodes=dict.fromkeys(earlier.nodes, Outcome.RUNNING),
                step=step,
            )
        if job:
            self.journal.add_job(job, inputs)
        name = str(next(self._names))
        self._jobs[name] = asyncio.create_task(self._results(call, earlier.answered, job))
        return {"job": {"id": name, "name": name}}

    async def poll(self, name: str) -> Any:
        job = self._find(name)
        if self._long_polls or len(self._jobs) == 1:
            await asyncio.wait([job], timeout=_HOLD)
        self._require_going()
        if job.done() and job.exception():
            self._jobs.pop(name, None)
            job.result()
        return {"name": name, "state": "finished" if job.done() else "running"}

    async def report(self, name: str) -> Any:
        self._find(name)
        return {"items": []}  # Bolt asks for it, and does not read it

    async def nodes(self, name: str) -> Any:
        await asyncio.wait([job := self._find(name)])
        self._require_going()
        self._jobs.pop(name, None)
        return job.result()

    def may_go_on_from(self, step: int) -> bool:
        """Tell whether the journal says which nodes failed in a step, and how all else went.

        It lacks the jobs that Bolt never collected, as when a `wait` gave up on their branch.
        """
        return not self._jobs and step not in self._unread_steps

    def halt(self) -> None:
        """Send no more jobs."""
        self._sender.halt()
        for job in self._jobs.values():
            job.cancel()

    async def settle(self) -> None:
        """Send no more jobs, and wait until PE has named those that are on their way."""
        self.halt()
        await asyncio.gather(*self._jobs.values(), return_exceptions=True)
        await self._sender.settle(_WIND_DOWN)

    async def stop_jobs(self, *, force: bool) -> None:
        """Stop whatever Bolt left running in PE, and record what is known of it."""
        left = [job for job in self.journal.jobs.values() if job.pe_job and not job.state.ended]
        await asyncio.gather(*(self._stop(job, force) for job in left))

    async def finish_plan_jobs(self, verdict: Verdict) -> None:
        parts = self._parts
        for name in self._sender.plan_jobs:
            try:
                async with asyncio.timeout(_WIND_DOWN):
                    await finish_plan_job(parts.pe, name, verdict)
            except (PeError, TimeoutError):
                return
            await parts.database.write_with_retry(jobs.close_plan_job, self.run_id, name)

    async def _results(self, call: calls.Task, answered: list[JobEntry], job: Job | None) -> Any:
        """Return PE's list of results for the nodes of a call. Raises PeRefusedError."""
        entries = [*answered, await self._outcome(call, job)] if job else answered
        if len(entries) > 1:  # a step that is sent again to some of its nodes
            return {"items": [item for entry in entries for item in entry.results]}
        if entries[0].error:
            raise PeRefusedError(400, entries[0].error)
        return {"items": entries[0].items}

    async def _outcome(self, call: calls.Task, job: Job) -> JobEntry:
        """See a job to its end, and journal what Bolt is about to hear of it."""
        assert job.step
        entry = JobEntry(job.step, job.task, list(job.nodes))
        try:
            sent = job if job.pe_job else await self._send(call, job)
            entry = replace(entry, items=(await watch(self._parts, sent)).get("items"))
        except (PeError, RefusedError) as error:
            refused = self.journal.jobs[job.number].state is JobState.REFUSED
            entry = replace(entry, error=dict(Refusal.of(error).body), sent=not refused)
            if entry.sent:
                self._unread_steps.add(job.step)
        self.journal.keep(entry)
        return entry

    async def _send(self, call: calls.Task, job: Job) -> Job:
        terms = self._parts.claim.terms
        try:
            require_task(terms, job.task)
            require_nodes(terms, job.nodes, self._touched)
        except ForbiddenError as error:
            shown = {self._masker.text(node)[:255]: now for node, now in job.nodes.items()}
            await self._sender.refuse(job.model_copy(update={"nodes": shown}), error)
            raise
        self._touched |= job.nodes.keys()
        body = call.model_dump(exclude_unset=True) | {"scope": {"nodes": list(job.nodes)}}
        body["description"] = call.description and self._masker.text(call.description)
        # With five connections, a burst of parallel steps survives only if each answer is instant.
        seen = 1
        while not self._long_polls and len(self._jobs) > seen:
            seen = len(self._jobs)
            await asyncio.sleep(_BURST_WINDOW)
        return await self._sender.send(job, body)

    def _hear_again(self, entry: JobEntry, inputs: bytes) -> None:
        if entry.sent:
            self._touched.update(entry.nodes)
            if entry.error:
                self._unread_steps.add(entry.step)
        self.journal.hear_again(
            entry.step, inputs, answers(entry.task, {"items": entry.items or []})
        )

    def _keep_entries(self, call: calls.Entries) -> None:
        self._require_going()  # or else the plan has heard the gateway's refusals
        for entry in call.entries:
            self.journal.keep(entry)

    def _diverge(self, why: str) -> None:
        self.halt()
        self.replay.fail(
            f"the replay diverged after {self.journal.steps} steps: {self._shown(why)}"
        )

    def _shown(self, text: str) -> str:
        return self._masker.text(printable(text))[:_MAX_WHY]

    async def _stop(self, job: Job, force: bool) -> None:
        parts = self._parts

        # Neither waits for the database: the job has to stop even while that is away.
        async def record(news: Job, said: Mapping[str, Answer]) -> None:
            parts.journal.remember(news, said)

        async def note(text: str) -> None:
            parts.log.note(text)

        try:
            async with asyncio.timeout(_WIND_DOWN):
                await stop_job(parts.pe, job, force=force, record=record, note=note)
        except (PeError, TimeoutError) as error:
            why = str(error) or "PE did not answer"
            parts.log.note(f"PE job {job.pe_job} will be stopped as soon as PE allows: {why}")

    def _find(self, name: str) -> asyncio.Task[Any]:
        if name not in self._jobs:
            raise NotFoundError("unknown-job", "that job is not one of this run's")
        return self._jobs[name]

    def _require_going(self) -> None:
        if self._sender.halted:
            raise UnavailableError("run-stopped", "the run is being stopped")
