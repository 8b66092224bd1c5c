"""The records that every layer shares, and the one table of legal run transitions."""

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class State(StrEnum):
    """Where a run stands."""

    AWAITING_APPROVAL = "awaiting_approval"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    PARTIAL = "partial"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    REJECTED = "rejected"
    EXPIRED = "expired"
    LOST = "lost"

    @property
    def final(self) -> bool:
        return self not in TRANSITIONS


# Nothing leads back from `running`: that is why a run starts at most once.
TRANSITIONS: Mapping[State, frozenset[State]] = {
    State.AWAITING_APPROVAL: frozenset(
        {State.QUEUED, State.CANCELLED, State.REJECTED, State.EXPIRED}
    ),
    State.QUEUED: frozenset({State.RUNNING, State.CANCELLED, State.REJECTED, State.EXPIRED}),
    State.RUNNING: frozenset(
        {State.SUCCEEDED, State.PARTIAL, State.FAILED, State.TIMED_OUT, State.CANCELLED, State.LOST}
    ),
}


class Outcome(StrEnum):
    """What happened on one node."""

    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"
    RUNNING = "running"
    UNKNOWN = "unknown"
    UNTOUCHED = "untouched"


class JobState(StrEnum):
    """Where a job stands. `refused` means that PE provably never took it."""

    SENDING = "sending"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    REFUSED = "refused"
    UNKNOWN = "unknown"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class RunError(Record):
    """Why a run did not succeed: Bolt's own error, or one whose kind starts with `planrunner/`."""

    kind: str
    msg: str
    details: dict[str, Any] = {}


class Job(Record):
    """One task that the orchestrator executes for a run."""

    number: int = Field(description="Counts from 1 within the run.")
    task: str
    state: JobState
    pe_job: str | None = Field(None, description="The job's id in PE.")
    plan_job: str | None = Field(None, description="The id of the PE plan job that holds it.")
    nodes: dict[str, Outcome]


class RunSummary(Record):
    """A run without its result, jobs and node list."""

    id: str
    wrapper: str
    state: State
    requester: str
    environment: str
    revision: str
    params: dict[str, Any] = Field(description="With defaults filled in and secrets masked.")
    reason: str | None
    cancelled_by: str | None = Field(description="Who asked to cancel it, if anyone did.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    node_counts: dict[Outcome, int]


class Run(RunSummary):
    """One request for one wrapper, and its record."""

    result: Any = Field(description="The value that the plan returned.")
    error: RunError | None
    nodes: dict[str, Outcome]
    jobs: list[Job]


class Event(Record):
    """One thing that happened to a run. `number` counts from 1 without gaps."""

    number: int
    kind: Literal["state", "log", "nodes"]
    data: dict[str, Any]


class Terms(Record):
    """What the wrapper allowed when the run was accepted."""

    plan: str
    timeout: float
    node_patterns: list[str]
    max_nodes: int | None
    tasks: list[str] | None


class PlanInput(Record):
    """The plan's real parameters, and the texts in them that nobody may be shown."""

    params: dict[str, Any] = Field(repr=False)
    secrets: list[str] = Field(repr=False)


class Claim(Record):
    """A run that one worker has been given to start."""

    id: str
    requester: str
    environment: str
    revision: str
    terms: Terms
    sealed_input: str = Field(repr=False)


class Verdict(Record):
    """How a run ended. `nodes` holds only corrections to what its jobs recorded."""

    state: State
    result: Any = None
    error: RunError | None = None
    nodes: dict[str, Outcome] = {}


class Environment(Record):
    """A Puppet environment, and the revision that new runs in it get."""

    name: str
    revision: str | None = Field(None, description="Null until the first publish.")
    commit: str | None = Field(None, description="The signature in r10k's marker, if any.")
    published_at: datetime | None = None
    publishing_since: datetime | None = Field(None, description="Set while new code is on its way.")
    error: str | None = Field(None, description="Why the live code is not published.")
