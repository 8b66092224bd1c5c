"""Learning soon, and with few requests, that jobs have ended.

One listing of the jobs that have lately ended serves all of a worker's jobs. Each job is also
polled by itself: seldom while the listing works, and often on a PE that has no such listing.
"""

import asyncio
import contextvars
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import structlog

from planrunner.pe.connection import may_pass
from planrunner.pe.https import PeError
from planrunner.pe.orchestrator import Orchestrator, job_state
from planrunner.runtime.loops import nap

log = structlog.get_logger()

Details = Mapping[str, Any]
"""What PE says of a job, by itself or in a listing."""

_LIST_INTERVAL = 0.5
_MOST_LISTED = 500
_OVERLAP = 2
"""Seconds by which listings overlap, since PE may store a job's end a little after its time."""
_LIST_AGAIN_AFTER = 600

# Polls a second that all of a worker's jobs share.
_WITHOUT_LISTING = 5
_FOR_PROGRESS = 4
_AS_SAFETY_NET = 1


@dataclass(eq=False)
class WatchedJob:
    name: str
    began: float = field(default_factory=time.monotonic)
    polled_at: float | None = None
    listed: Details | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class JobWatch:
    """Watches all of a worker's jobs. It lists ended jobs only while it has any to watch."""

    def __init__(self, pe: Orchestrator) -> None:
        self._pe = pe
        self._jobs: set[WatchedJob] = set()
        self._lister: asyncio.Task[None] | None = None
        self._listed_from = math.inf
        self._listed_until = -math.inf
        """Every job that ended between these two monotonic times has been listed."""
        self._no_listing_until = -math.inf
        self._clock_offset = -math.inf
        """PE's clock is at least this far ahead of our monotonic one, by the times it has given."""

    @asynccontextmanager
    async def watching(self, name: str) -> AsyncIterator[WatchedJob]:
        self._jobs.add(job := WatchedJob(name))
        if self._lister is None:
            self._listed_from = math.inf
            self._lister = asyncio.create_task(self._keep_listing(), context=contextvars.Context())
        try:
            yield job
        finally:
            self._jobs.remove(job)
            if not self._jobs:
                lister, self._lister = self._lister, None
                lister.cancel()
                await asyncio.wait([lister])

    async def news(self, job: WatchedJob, *, for_progress: bool) -> Details:
        """Return a job's details when it has ended, or is due for a poll. Raises PeError.

        `for_progress` says that the details are of use before the job's end too.
        """
        while job.polled_at is not None:
            await nap(self._pause_without_listing(job), job.ended)
            if job.listed:
                return job.listed
            if time.monotonic() - job.polled_at >= self._least_pause(job, for_progress):
                break
        relied_on_listing, began = self._is_covered(job), time.monotonic()
        details: Details = await self._pe.ask(f"jobs/{job.name}")
        job.polled_at = began
        if relied_on_listing and not job.listed and self._should_have_been_listed(details):
            self._stop_listing(f"it left out job {job.name}")
        self._read_clock(details)
        return details

    def _is_covered(self, job: WatchedJob) -> bool:
        """Tell whether the listing will show the job's end."""
        return job.polled_at is not None and job.polled_at >= self._listed_from

    def _pause_without_listing(self, job: WatchedJob) -> float:
        """A few jobs are polled at least as often as Bolt would, and many share a few polls."""
        age = time.monotonic() - job.began
        share = min(age / 2, len(self._jobs) / _WITHOUT_LISTING)
        least = 0.2
        if len(self._jobs) <= _WITHOUT_LISTING:  # a quick task may just have missed its first poll
            least = min(max(0.02, 4 * age), least)
        return min(max(least, min(age / 5, 1), share), self._pe.config.max_poll_interval)

    def _least_pause(self, job: WatchedJob, for_progress: bool) -> float:
        if not self._is_covered(job):
            return 0
        assert job.polled_at is not None
        share = (len(self._jobs) - 1) / (_FOR_PROGRESS if for_progress else _AS_SAFETY_NET)
        return max(self._pe.poll_interval(job.polled_at - job.began), share)

    async def _keep_listing(self) -> None:
        took = 0.0
        while True:
            # A PE that is slow to answer is asked less often.
            await asyncio.sleep(min(max(_LIST_INTERVAL, took), self._pe.config.max_poll_interval))
            began = time.monotonic()
            if began >= self._no_listing_until and math.isfinite(self._clock_offset):
                await self._list(began)
            took = time.monotonic() - began

    async def _list(self, began: float) -> None:
        """Tell the jobs that have ended. After a gap, each job is polled until it is covered."""
        if self._listed_from == math.inf:
            self._listed_until = began
        since = math.floor(self._next_listing_from())
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(since))
        path = f"jobs?min_finish_timestamp={stamp}&order=desc&limit={_MOST_LISTED}"
        try:
            ended = _ended_jobs(await self._pe.ask(path, patient=False), since)
        except PeError as error:
            self._listed_from = math.inf
            if not may_pass(error):
                self._stop_listing(str(error))
            return
        if ended is None:
            self._stop_listing("this PE does not know min_finish_timestamp")
            return
        for details in ended.values():
            self._read_clock(details)
        for job in self._jobs:
            if job.name in ended:
                job.listed = ended[job.name]
                job.ended.set()
        whole = len(ended) < _MOST_LISTED and began >= self._no_listing_until
        self._listed_from = min(self._listed_from, began) if whole else math.inf
        self._listed_until = began

    def _next_listing_from(self) -> float:
        """Return a time by PE's clock, which need not agree with this host's."""
        return self._listed_until + self._clock_offset - _OVERLAP

    def _should_have_been_listed(self, details: Details) -> bool:
        ended_at = _changed_at(details) if job_state(details).ended else None
        return ended_at is not None and ended_at + 1 < self._next_listing_from()

    def _stop_listing(self, why: str) -> None:
        if self._no_listing_until == -math.inf:
            log.info("job_listing_unusable", why=why, hint="each job is polled by itself")
        self._no_listing_until = time.monotonic() + _LIST_AGAIN_AFTER
        self._listed_from = math.inf
        self._clock_offset = -math.inf  # PE's clock may have been put back

    def _read_clock(self, details: Details) -> None:
        if (changed_at := _changed_at(details)) is not None:
            self._clock_offset = max(self._clock_offset, changed_at - time.monotonic())


def _ended_jobs(reply: Any, since: float) -> dict[str, Details] | None:
    """Return a listing's jobs by name, or None if it has any that was not asked for."""
    with suppress(KeyError, TypeError, AttributeError):
        items = reply["items"]
        if all(job_state(item).ended and (_changed_at(item) or since) >= since for item in items):
            return {str(item["name"]): item for item in items}
    return None


def _changed_at(details: Details) -> float | None:
    """Return when a job entered its present state, by PE's clock."""
    with suppress(LookupError, TypeError, ValueError):
        text = details.get("timestamp") or details["status"][-1]["enter_time"]
        return datetime.fromisoformat(text).timestamp()
    return None
