"""The records that every layer shares, and the tables of legal run and job transitions."""

import math
from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import CoreSchema, core_schema

TOLERANT = {"tolerant": True}
"""The validation context that lets a later release's enum values through. The client uses it."""


def _known_or_later(value: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    try:
        return check(value)
    except ValidationError:
        if info.context == TOLERANT and isinstance(value, str):
            return value
        raise


class _Enum(StrEnum):
    """An enum of the API. The service refuses an unknown value, and the client keeps it."""

    @classmethod
    def read(cls, value: str) -> Self:
        """Return the member with this value, or else a new one that equals no known member."""
        try:
            return cls(value)
        except ValueError:
            later = str.__new__(cls, value)
            later._name_, later._value_ = value.upper(), value
            return later

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        checked = core_schema.with_info_wrap_validator_function(_known_or_later, handler(source))
        return core_schema.no_info_after_validator_function(cls.read, checked)


class State(_Enum):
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
        """Whether the run has ended. That is not assumed of a state from a later release."""
        return self not in TRANSITIONS and self.name in State.__members__


# Nothing leads back from `running`, so a run starts at most once. A recovery keeps it `running`.
# A waiting run is lost only by a restore, since it may have started after the backup.
TRANSITIONS: Mapping[State, frozenset[State]] = {
    State.AWAITING_APPROVAL: frozenset(
        {State.QUEUED, State.CANCELLED, State.REJECTED, State.EXPIRED, State.LOST}
    ),
    State.QUEUED: frozenset(
        {State.RUNNING, State.CANCELLED, State.REJECTED, State.EXPIRED, State.LOST}
    ),
    State.RUNNING: frozenset(
        {State.SUCCEEDED, State.PARTIAL, State.FAILED, State.TIMED_OUT, State.CANCELLED, State.LOST}
    ),
}


class Outcome(_Enum):
    """What happened on one node."""

    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"
    RUNNING = "running"
    UNKNOWN = "unknown"
    UNTOUCHED = "untouched"


UNDONE = (Outcome.FAILED, Outcome.UNKNOWN, Outcome.SKIPPED, Outcome.UNTOUCHED)
"""The outcomes that a retry can be for."""


def overall(outcomes: Iterable[Outcome]) -> Outcome:
    """Sum up a node's steps so far, oldest first. The run's end judges it in full.

    The last one counts, since plans poll and retry; but no later step settles one still in doubt.
    """
    touched = [outcome for outcome in outcomes if outcome is not Outcome.UNTOUCHED]
    for doubt in (Outcome.RUNNING, Outcome.UNKNOWN):
        if doubt in touched:
            return doubt
    return touched[-1] if touched else Outcome.UNTOUCHED


class JobState(_Enum):
    """Where a job stands. `refused` means that PE provably never took it."""

    SENDING = "sending"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    STOPPING = "stopping"
    STOPPED = "stopped"
    REFUSED = "refused"
    UNKNOWN = "unknown"

    @property
    def ended(self) -> bool:
        """Whether PE is done with the job. After a forced stop, its task may still run on."""
        return self in (JobState.FINISHED, JobState.FAILED, JobState.STOPPED, JobState.REFUSED)


# A worker may record several changes in one commit, so `sending` can lead anywhere.
# A refused job was never taken by PE, which is why it alone may be sent again.
_JOB_ENDS = frozenset({JobState.FINISHED, JobState.FAILED, JobState.STOPPED})
JOB_TRANSITIONS: Mapping[JobState, frozenset[JobState]] = {
    JobState.SENDING: frozenset(JobState) - {JobState.SENDING},
    JobState.REFUSED: frozenset({JobState.SENDING, JobState.REFUSED}),
    JobState.RUNNING: _JOB_ENDS | {JobState.RUNNING, JobState.STOPPING, JobState.UNKNOWN},
    JobState.UNKNOWN: _JOB_ENDS | {JobState.UNKNOWN, JobState.STOPPING, JobState.REFUSED},
    JobState.STOPPING: _JOB_ENDS | {JobState.STOPPING},
}


class Priority(_Enum):
    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"
    URGENT = "urgent"

    @property
    def rank(self) -> int:
        """The number that is stored, and that orders the queue."""
        return {"low": 10, "normal": 20, "high": 30, "urgent": 40}[self]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Identity(Record):
    """Whom a token stands for."""

    user: str
    token: str | None = None
    """The id of a service token."""
    wrappers: list[str] | None = None
    console: bool = False
    """Whether it is the token of the PE console's tasks."""
    pe_user: str | None = None
    """The id of a PE user."""
    pe_roles: list[str] = []


class Approval(Record):
    user: str
    comment: str | None
    at: datetime


class AuditEntry(Record):
    """One line of the audit record. `user` is null for a change to a file."""

    number: int
    at: datetime
    action: str
    user: str | None
    run: str | None
    wrapper: str | None
    details: dict[str, Any]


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
    pe_job: str | None = Field(default=None, description="The job's id in PE.")
    plan_job: str | None = Field(
        default=None, description="The id of the PE plan job that holds it."
    )
    nodes: dict[str, Outcome]
    drift: list[str] = Field(
        default=[], description="The task's files that differed in the live code when it was sent."
    )
    force_tried: bool = Field(default=False, description="Whether PE was asked for a forced stop.")
    step: int | None = Field(default=None, description="The step that it is a part of.")

    @property
    def busy_nodes(self) -> list[str]:
        """The nodes on which its task may still be running, even if PE has ended the job."""
        doubtful = (Outcome.RUNNING, Outcome.UNKNOWN)
        return [node for node, outcome in self.nodes.items() if outcome in doubtful]

    def changed(self, state: JobState, news: Mapping[str, Outcome], unfinished: Outcome) -> "Job":
        """Take in news of its nodes. Those that have not ended become `unfinished`."""
        latest = {node: news.get(node, outcome) for node, outcome in self.nodes.items()}
        nodes = {
            node: unfinished if now is Outcome.RUNNING else now for node, now in latest.items()
        }
        return self.model_copy(update={"state": state, "nodes": nodes})


class Step(Record):
    """One call in a plan that acts on nodes. It makes no job, one, or several."""

    number: int = Field(description="Counts from 1 within the run, in the order of their starts.")
    kind: str = Field(
        description="`task`, `command`, `script`, `upload`, `download`, `apply` or `wait`;"
        " or `result`, for failures that only the plan's own result reports."
    )
    name: str = Field(description="The task's name, or else the kind.")
    description: str | None = Field(description="What the plan calls it.")
    node_counts: dict[Outcome, int] = {}


class NodeResult(Record):
    """What one node said in one step, masked and capped."""

    run: str = Field(description="In a rollout, the run of the wave or the health check.")
    step: int
    name: str
    description: str | None
    node: str
    outcome: Outcome
    value: Any = Field(description="Null unless the wrapper's `output` keeps it.")
    error: RunError | None


class RunFile(Record):
    """A file that a plan wrote in its working folder, kept with its secrets masked."""

    run: str = Field(description="In a rollout, the run of the wave or the health check.")
    name: str = Field(description="Its path within the working folder.")
    size: int = Field(description="In bytes.")


MOST_FAILURES = 10
"""How many groups a run's `failures` holds."""


class Failure(Record):
    """Nodes on which one step went wrong in the same way, and was not made good."""

    run: str = Field(description="In a rollout, the first of its runs in which it happened.")
    step: int
    name: str
    description: str | None
    outcome: Outcome = Field(description="The step's outcome on these nodes.")
    reason: str = Field(description="One line that says why.")
    caught: bool = Field(description="Whether the plan went on, and the nodes count as `ok`.")
    count: int
    nodes: list[str] = Field(description="The first 20 of them.")


class Wait(Record):
    """What a run waits for."""

    kind: Annotated[
        Literal[
            "approval",
            "freeze",
            "rbac",
            "wrapper_limit",
            "requester_limit",
            "node_lock",
            "worker",
            "orchestrator",
            "memory",
            "disk",
            "slot",
            "turn",
            "pause",
        ],
        WrapValidator(_known_or_later),
    ]
    detail: str
    holder: str | None = Field(default=None, description="For a node lock, the run that has it.")
    since: datetime | None = Field(
        default=None, description="For the orchestrator, when a worker first found it unavailable."
    )
    until: datetime | None = Field(
        default=None, description="For a `pause` until a time or a window's opening, when it ends."
    )
    window: str | None = Field(default=None, description="For such a `pause`, the run's window.")

    @property
    def for_a_time(self) -> bool:
        """Whether it is a `pause` that the clock ends, and not a person."""
        return bool(self.until or self.window)


class Freeze(Record):
    """A stop on runs and their jobs. Null for `wrapper` or `environment` means every one."""

    wrapper: str | None
    environment: str | None
    reason: str
    user: str
    created_at: datetime
    id: str = Field(default="", description="It changes whenever the freeze does.")
    except_wrappers: list[str] = Field(default=[], description="Those that it does not hold.")

    def covers(self, wrapper: str, environment: str) -> bool:
        in_scope = self.wrapper in (None, wrapper) and self.environment in (None, environment)
        return in_scope and wrapper not in self.except_wrappers

    def describe(self) -> str:
        scope = freeze_scope(self.wrapper, self.environment, self.except_wrappers)
        return f"{self.user} froze {scope}: {' '.join(self.reason.split())}"


def freeze_scope(wrapper: str | None, environment: str | None, excepted: Iterable[str]) -> str:
    """Say what a freeze covers."""
    what = f"wrapper {wrapper}" if wrapper else "everything"
    where = f" in environment {environment}" if environment else ""
    names = ", ".join(excepted)
    return f"{what}{where} except {names}" if names else f"{what}{where}"


class Lock(Record):
    """An exclusive run's hold on a node."""

    node: str
    run: str
    wrapper: str
    requester: str
    state: State = Field(description="The run's. If final, a job may still be busy on the node.")
    created_at: datetime

    def describe(self) -> str:
        held = f"{self.node} is locked by run {self.run} ({self.wrapper}, for {self.requester})"
        if not self.state.final:
            return held
        return f"{held}, which is {self.state} but may still have a task running there"


class Wave(Record):
    """One part of a rollout's nodes."""

    number: int = Field(description="Counts from 1.")
    canary: bool
    size: int
    run: str | None = Field(description="Null until the wave's turn has come.")
    state: State | None
    check_run: str | None = Field(description="The run of the health check that follows it.")
    check_state: State | None
    caught_failures: int = Field(default=0, description="How many nodes its run lists there.")
    check_caught_failures: int = Field(default=0, description="The same, of its health check.")
    check_failures: int = Field(
        default=0, description="The nodes that are failed or unknown after its health check."
    )
    skipped: int = Field(
        default=0, description="The nodes that `offline: skip` left out. If all, it has no run."
    )
    error: str | None = Field(
        default=None, description="The message of its run's error, or else of its check's."
    )


class Rollout(Record):
    waves: list[Wave]
    failures: int = Field(description="Nodes that have used up some of the budget.")
    max_failures: int
    paused: str | None = Field(description="Why it waits for somebody to resume it, if it does.")
    paused_by: str | None = Field(default=None, description="Null unless a person paused it.")
    paused_by_team: bool = Field(
        default=False, description="Whether that was its requester, or one of their team."
    )
    busy_nodes: list[str] = Field(
        default=[], description="Where a job of one of its ended runs may still be running."
    )
    left_out: list[str] = Field(default=[], description="The nodes that `offline: skip` left out.")


class Retry(Record):
    """A run that was made as a retry of another."""

    id: str
    state: State
    requester: str
    created_at: datetime
    from_failure: bool
    retry_of: str | None = Field(default=None, description="That run, or another of its retries.")
    started_at: datetime | None = None

    @property
    def may_have_run(self) -> bool:
        """Whether it has started, or may yet start."""
        return self.started_at is not None or not self.state.final


class FailedStep(Record):
    """The step of a failed run that another run goes on from."""

    run: str = Field(description="In a rollout, the run of the half-done wave.")
    step: Step


class LeftOut(Record):
    why: str
    count: int

    def describe(self) -> str:
        return f"{self.count} as {self.why}"


class Selection(Record):
    """How a run's nodes were found at its submit."""

    by: list[str] = Field(description="Each selection, query or inventory group, in words.")
    left_out: list[LeftOut] = Field(description="The nodes that matched, and are not in the run.")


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
    approver_role: str | None = Field(description="The role whose people have to approve it.")
    approvals_needed: int
    roles: list[str] = Field(
        default=[], description="The requester's roles that the wrapper allowed at the submit."
    )
    attributed_to: str | None = Field(
        default=None,
        description="For a console run, the PE user that it seems to be from, or `unknown`.",
    )
    parent: str | None = Field(default=None, description="The rollout that it is a part of.")
    is_rollout: bool = False
    schedule: str | None = Field(default=None, description="The schedule that asked for it.")
    not_before: datetime | None = None
    not_after: datetime | None = None
    window: str | None = Field(default=None, description="The window in which it may start.")
    retry_of: str | None = None
    from_failure: bool = Field(
        default=False, description="Whether it goes on from the step at which another run failed."
    )
    recoveries: int = Field(
        default=0, description="How often a new Bolt carried it on, after a fault or a park."
    )
    suspicious: str | None = Field(default=None, description="Why its success is in doubt.")
    caught_failures: list[str] = Field(
        default=[], description="The `ok` nodes on which a step failed, and the plan went on."
    )
    node_outcome: Outcome | None = Field(
        default=None, description="In a search by node, that node's outcome."
    )
    node_half_done: bool = Field(
        default=False,
        description="In a search by node, whether that node is `ok` in a plan that stopped early,"
        " and so may be half done.",
    )
    queue_position: int | None = Field(
        default=None, description="While queued: its place in the order of turns, from 1."
    )
    waiting_for: Wait | None = Field(
        default=None, description="Set while it waits, or is held while running."
    )


class Run(RunSummary):
    """One request for one wrapper, and its record."""

    result: Any = Field(description="The value that the plan returned.")
    error: RunError | None
    nodes: dict[str, Outcome]
    approvals: list[Approval]
    jobs: list[Job]
    plan_jobs: list[str] = Field(description="The ids of its plan jobs in PE.")
    drift: list[str] = Field(description="The tasks whose live files were not the revision's.")
    steps: list[Step] = Field(default=[], description="A rollout's steps are in its waves' runs.")
    failures: list[Failure] = Field(
        default=[], description="What went wrong on its nodes: at most 10 groups, worst first."
    )
    file_count: int = Field(
        default=0, description="How many files are kept that its plan, or its waves' plans, wrote."
    )
    must_run: list[str] = Field(default=[], description="The steps that make a node done.")
    recoverable: bool | None = Field(
        default=None,
        description="Whether it would outlive its worker. Null unless a plan is running.",
    )
    unrecoverable: str | None = Field(default=None, description="Why it would not, or did not.")
    failed_step: int | None = Field(
        default=None,
        description="The step that `from_failure` would send again, if that is on offer."
        " In a rollout, it is a step of the last wave's run.",
    )
    goes_on_from: FailedStep | None = Field(
        default=None, description="With `from_failure`, for as long as the failed run is kept."
    )
    retries: list[Retry] = Field(
        default=[], description="The retries of it, and of those, oldest first."
    )
    selection: Selection | None = Field(default=None, description="Null if its nodes were named.")
    rollout: Rollout | None = None
    code_published_at: datetime | None = Field(
        default=None, description="When its revision was published."
    )
    stale_code: str | None = Field(
        default=None, description="Why the live code may have been newer, and how old this was."
    )

    @property
    def busy_nodes(self) -> list[str]:
        """The nodes on which one of its jobs, or of a rollout's ended runs, may be running."""
        if self.rollout:
            return self.rollout.busy_nodes
        return sorted({node for job in self.jobs for node in job.busy_nodes})

    @property
    def perhaps_half_done(self) -> list[str]:
        """The `ok` nodes of a plan that failed, unless a rollout or `must_run` has judged them."""
        returned = self.state in (State.SUCCEEDED, State.PARTIAL)
        if self.rollout or self.must_run or returned or not self.state.final:
            return []
        return [node for node, outcome in self.nodes.items() if outcome is Outcome.OK]

    @property
    def outcomes_for_retry(self) -> dict[str, Outcome]:
        """Its nodes as a retry chooses them: those that may be half done count as `unknown`."""
        return self.nodes | dict.fromkeys(self.perhaps_half_done, Outcome.UNKNOWN)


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
    priority: Priority = Priority.NORMAL
    max_concurrent: int | None = None
    exclusive: bool = False
    on_drift: Literal["warn", "fail"] = "warn"
    queried_nodes: list[str] = []
    protected: list[str] = []
    needs_guard: bool = False
    """Whether a caller's value is safe only under the transport guard."""
    caught_failures: Literal["warn", "fail"] = "warn"
    may_fail: list[str] = []
    must_run: list[str] = []
    output: Literal["failures", "all", "none"] = "failures"
    has_secrets: bool = True
    """Whether any parameter is a secret. That is assumed of a run from release 0.1.0."""
    target_param: str | None = None
    """The parameter whose nodes `must_run` is about. Without one, it is about every node."""
    recover: bool = True
    pure_functions: list[str] = []
    local_steps: bool = False
    is_task: bool = False
    """Whether `plan` names a task, which is sent to the nodes of `target_param`."""
    defaults: list[str] = []
    """The parameters that got the wrapper's default."""
    warnings: list[str] = []
    """What the submit ignored, such as an inventory's transport settings."""


class PlanInput(Record):
    """The plan's real parameters, and the texts in them that nobody may be shown."""

    params: dict[str, Any] = Field(repr=False)
    secrets: list[str] = Field(repr=False)
    from_failure: bool = False
    inventory: dict[str, Any] = Field(default={}, repr=False)


class Claim(Record):
    """A run that one worker has been given, to start or to carry on."""

    id: str
    wrapper: str
    requester: str
    environment: str
    revision: str
    terms: Terms
    sealed_input: str = Field(repr=False)
    parent: str | None = None
    worker: str | None = None
    recoveries: int = 0
    """With `worker`, it fences every earlier Bolt of the run."""
    unrecoverable: str | None = None
    replays: str | None = None
    """The failed run whose journal it goes on from."""
    time_left: float = math.inf
    """Seconds from the claim to the run's timeout."""


class Verdict(Record):
    """How a run ended. `nodes` holds only corrections to what its journal says."""

    state: State
    result: Any = None
    error: RunError | None = None
    nodes: dict[str, Outcome] = {}
    failed_step: int | None = None
    """The last step, if its uncaught failure is all that ended the plan."""


class Environment(Record):
    """A Puppet environment, and the revision that new runs in it get."""

    name: str
    revision: str | None = Field(None, description="Null until the first publish.")
    commit: str | None = Field(default=None, description="The signature in r10k's marker, if any.")
    published_at: datetime | None = None
    publishing_since: datetime | None = Field(None, description="Set while new code is on its way.")
    error: str | None = Field(None, description="Why the live code is not published.")
    warnings: list[str] = Field([], description="What a run may miss in its revision.")
