"""One run's jobs, and what they add up to on each node."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from planrunner.model import Job, JobState, Outcome
from planrunner.store import jobs
from planrunner.store.database import Database


def overall(outcomes: Iterable[Outcome]) -> Outcome:
    """Sum up a node's jobs, oldest first.

    The last one counts, since plans poll and retry; but no later job settles one still in doubt.
    """
    touched = [outcome for outcome in outcomes if outcome is not Outcome.UNTOUCHED]
    for doubt in (Outcome.RUNNING, Outcome.UNKNOWN):
        if doubt in touched:
            return doubt
    return touched[-1] if touched else Outcome.UNTOUCHED


class Ledger:
    """Memory changes first, so parallel steps see each other and a cancelled write is made up."""

    def __init__(self, database: Database, run_id: str, worker: str) -> None:
        self._database = database
        self._run_id = run_id
        self._worker = worker
        self._numbers = itertools.count(1)
        self._lock = asyncio.Lock()
        self._jobs: dict[int, Job] = {}
        self._unsaved: set[int] = set()
        self._by_node: dict[str, dict[int, Outcome]] = defaultdict(dict)
        self._saved: dict[str, Outcome] = {}

    def __getitem__(self, number: int) -> Job:
        return self._jobs[number]

    @property
    def outcomes(self) -> dict[str, Outcome]:
        return {node: overall(by_job.values()) for node, by_job in self._by_node.items()}

    @property
    def touched(self) -> set[str]:
        return {node for node, now in self.outcomes.items() if now is not Outcome.UNTOUCHED}

    async def intend(self, task: str, plan_job: str | None, nodes: Collection[str]) -> int | None:
        """Commit a job before it is sent, and return its number; or None if it must not be sent."""
        job = Job(
            number=next(self._numbers),
            task=task,
            state=JobState.SENDING,
            plan_job=plan_job,
            nodes=dict.fromkeys(nodes, Outcome.RUNNING),
        )
        self._remember(job)
        allowed = False
        try:
            async with self._lock:
                news = self._news(job)
                allowed = await self._database.insist(
                    jobs.intend, self._run_id, self._worker, job, news
                )
                self._saved |= news if allowed else {}
        finally:
            if not allowed:
                self._remember(_changed(job, JobState.REFUSED, {}, Outcome.UNTOUCHED))
        return job.number if allowed else None

    async def sent(self, number: int, pe_job: str) -> None:
        changes = {"state": JobState.RUNNING, "pe_job": pe_job}
        await self._update(self[number].model_copy(update=changes))

    async def refused(self, number: int) -> None:
        await self._update(_changed(self[number], JobState.REFUSED, {}, Outcome.UNTOUCHED))

    async def progress(self, number: int, state: JobState, outcomes: Mapping[str, Outcome]) -> None:
        """Record PE's word. Once we stop watching a job, a node that has not ended is unknown."""
        unfinished = Outcome.RUNNING if state is JobState.RUNNING else Outcome.UNKNOWN
        await self._update(_changed(self[number], state, outcomes, unfinished))

    async def save(self) -> None:
        async with self._lock:
            while self._unsaved:
                job = self[min(self._unsaved)]
                news = self._news(job)
                await self._database.insist(jobs.record, self._run_id, job, news)
                self._saved |= news
                if self[job.number] is job:
                    self._unsaved.remove(job.number)

    async def _update(self, job: Job) -> None:
        if job != self[job.number]:
            self._remember(job)
            self._unsaved.add(job.number)
            await self.save()

    def _remember(self, job: Job) -> None:
        self._jobs[job.number] = job
        for node, outcome in job.nodes.items():
            self._by_node[node][job.number] = outcome

    def _news(self, job: Job) -> dict[str, Outcome]:
        now = {node: overall(self._by_node[node].values()) for node in job.nodes}
        return {node: outcome for node, outcome in now.items() if self._saved.get(node) != outcome}


def _changed(job: Job, state: JobState, news: Mapping[str, Outcome], unfinished: Outcome) -> Job:
    latest = {node: news.get(node, outcome) for node, outcome in job.nodes.items()}
    nodes = {node: unfinished if now is Outcome.RUNNING else now for node, now in latest.items()}
    return job.model_copy(update={"state": state, "nodes": nodes})
