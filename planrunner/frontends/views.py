"""What runs and wrappers say, worded once for the CLI, chat and the page.

A view is a list of facts. The front ends only lay facts out, so a fact that is added here appears
in all three. Every part of a fact is plain text, which may come from a user, a plan or a node.

Parameters and results are not facts: each front end writes those values whole, in its own quoting.
The CLI loads this module, so it imports only `model`, `wire`, `errors` and `text`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, Protocol

from planrunner.errors import some_of
from planrunner.model import (
    Freeze,
    Outcome,
    Priority,
    Retry,
    Rollout,
    Run,
    RunSummary,
    Selection,
    State,
    Wait,
)
from planrunner.text.duration import format_duration
from planrunner.wire import ParamInfo, Preview, TimingPreview, WrapperInfo

_MOST_GOOD_NAMES = 10
_HOLDS = ("orchestrator", "freeze", "worker")
_NO_NODE_OK = "no node is ok"
_HALF_DONE = "Nodes that may be half done"
_NOT_CONNECTED = re.compile(r"^(the node|\S+) is not connected to the PCP broker\.?$")


@dataclass(frozen=True)
class Names:
    """A list of nodes or files, which a front end may shorten, fold or only count."""

    names: Sequence[str]


@dataclass(frozen=True)
class RunId:
    """A run that a front end may link to."""

    id: str


@dataclass(frozen=True)
class StepId:
    """A step that a front end may link to."""

    run: str
    number: int

    def __str__(self) -> str:
        return f"step {self.number}"


Part = str | Names | RunId | StepId | datetime
Tone = Literal["plain", "warn", "bad"]


@dataclass(frozen=True)
class Fact:
    """One labelled statement."""

    label: str
    parts: Sequence[Part]
    """Joined with nothing between them, they make its text."""
    tone: Tone = "plain"
    details: Sequence["Fact"] = ()
    """Shown under it. There may be many, and a front end may show only the first."""
    public: bool = False
    """Whether a whole chat channel may read it, without its details and with `Names` counted."""


def as_text(fact: Fact, most_names: int, when: Callable[[datetime], str]) -> str:
    """Join a fact's parts, for a front end that has only text."""
    words = []
    for part in fact.parts:
        if isinstance(part, Names):
            words.append(some_of(part.names, most_names))
        elif isinstance(part, RunId):
            words.append(part.id)
        elif isinstance(part, datetime):
            words.append(when(part))
        else:
            words.append(str(part))
    return "".join(words)


def utc(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def approvals_needed(subject: Preview | RunSummary | WrapperInfo) -> Fact:
    if not subject.approvals_needed:
        return Fact("Approvals needed", ["none"])
    needed = f"{subject.approvals_needed} of the role {subject.approver_role}"
    return Fact("Approvals needed", [needed])


# Runs

FORCED_STOP = (
    "A forced stop ends PE's jobs at once, but not the tasks that have begun. Their nodes stay"
    " unknown, and keep any locks until somebody unlocks them."
)


class Doubted(Protocol):
    """A run, or as much of one as the timeline has."""

    @property
    def suspicious(self) -> str | None: ...

    @property
    def caught_failures(self) -> Sequence[str]: ...


def doubts(run: Doubted) -> list[str]:
    """Say why a run is not as good as its state. With any of these, a success is not green."""
    found = caught(len(run.caught_failures))
    return [*found, "suspicious"] if run.suspicious else found


def caught(count: int) -> list[str]:
    """Give the doubt that caught failures on so many nodes raise, if there is one."""
    return [f"caught failures on {count_nodes(count)}"] if count else []


def nothing_done(state: State, of_nodes: Iterable[Outcome]) -> list[str]:
    """Say so if a plan returned without having done its work on any node."""
    outcomes = set(of_nodes)
    returned = state in (State.SUCCEEDED, State.PARTIAL)
    if not returned or Outcome.OK in outcomes:
        return []
    if outcomes - {Outcome.UNTOUCHED, Outcome.SKIPPED}:
        return [_NO_NODE_OK]
    # A skipped node may have had some steps, though not those that must run.
    return ["skipped every node" if Outcome.SKIPPED in outcomes else "touched no node"]


def remarks(run: RunSummary) -> list[str]:
    """List all that has to be said wherever a run's state is."""
    part = [f"part of rollout {run.parent}"] if run.parent else []
    return doubts(run) + nothing_done(run.state, run.node_counts) + part


def failed_everywhere(run: RunSummary) -> str | None:
    """Word a `partial` run of which no part went well. Its state says that its plan returned."""
    failed, others = run.node_counts.get(Outcome.FAILED), run.node_counts.keys() - {Outcome.FAILED}
    if run.state is not State.PARTIAL or not failed or others & {Outcome.OK, Outcome.UNKNOWN}:
        return None
    if others:
        return "failed on every node that it did not pass over"
    return "failed on its only node" if failed == 1 else "failed on every node"


def remarked(words: str, said: Sequence[str]) -> str:
    """Put remarks beside a state: `succeeded (touched no node)`."""
    return f"{words} ({', '.join(said)})" if said else words


def node_outcome(
    run: RunSummary, outcome: str, *, caught: bool = False, half_done: bool = False
) -> str:
    """Word a node's outcome. Until its run ends, a later step may still fail on an `ok` node."""
    if half_done:
        return remarked(outcome, ["may be half done"])
    if outcome == Outcome.OK and not run.state.final:
        outcome = "ok so far"
    return remarked(outcome, ["caught failure"] if caught else [])


def node_verdict(run: Run, node: str) -> str:
    """Say how it went on one of a run's nodes."""
    caught = node in run.caught_failures
    return node_outcome(
        run, run.nodes[node], caught=caught, half_done=node in run.perhaps_half_done
    )


def node_in_run(run: RunSummary, node: str) -> str:
    """Say how it went on the node that a list of runs was searched by."""
    caught = node.strip().lower() in run.caught_failures
    return node_outcome(run, run.node_outcome or "", caught=caught, half_done=run.node_half_done)


def headline(run: RunSummary, style: Callable[[str], str] = str) -> str:
    """Say a run's state, time taken and node counts, to follow its name: `failed after 2s: 1 ok`.

    `style` may decorate the state and its remarks, for example with a colour.
    """
    if failed := failed_everywhere(run):
        state = style(remarked(failed, [each for each in remarks(run) if each != _NO_NODE_OK]))
    else:
        state = style(remarked(run.state, remarks(run)))
    words = state if run.state.final else f"is {state}"
    if run.started_at and run.finished_at:
        words += f" after {_time_between(run.started_at, run.finished_at)}"
    counts = node_counts(run.node_counts)
    if counts and (run.started_at or run.state.final):
        words += f": {counts}"
    return words


def run_notes(run: Run) -> list[Fact]:
    """Say what a run waits for, what went wrong, and what is in doubt."""
    notes = []
    if run.cancelled_by and not run.state.final:
        asked = f"{run.cancelled_by} asked for it; it ends once its worker has stopped it"
        notes.append(Fact("Cancelling", [asked, ", but tasks that have begun run on"], "warn"))
    if run.rollout and run.rollout.paused and run.waiting_for:
        notes.append(Fact("Paused", [run.rollout.paused], "warn", public=True))
    if run.waiting_for and (run.waiting_for.kind != "pause" or run.waiting_for.for_a_time):
        notes.append(waiting(run, run.waiting_for))
    if run.error:
        tone: Tone = "plain" if run.state is State.CANCELLED else "bad"
        # After a failed step, a plan's error may quote the node, as that of an `apply` does.
        public = not run.failures or run.error.kind.startswith("planrunner/")
        notes.append(Fact("Error", [run.error.msg, f" ({run.error.kind})"], tone, public=public))
    if run.rollout and run.state is State.FAILED and not run.failures:
        errors = [wave for wave in run.rollout.waves if wave.error]
        notes += [Fact(f"In wave {wave.number}", [wave.error or ""], "bad") for wave in errors[-1:]]
    if run.caught_failures and not any(failure.caught for failure in run.failures):
        notes.append(Fact("Caught failures on", [Names(run.caught_failures)], "warn"))
    notes += unfinished_work(run) + passed_over(run) + not_reached(run) + retried(run)
    if run.suspicious:
        notes.append(Fact("Suspicious", [run.suspicious], "warn", public=True))
    if run.stale_code:
        notes.append(Fact("Stale code", [run.stale_code, " (at the submit)"], "warn", public=True))
    if run.drift:
        drift = f"the live files of {some_of(run.drift)} were not the revision's"
        notes.append(Fact("Drift", [drift], "warn", public=True))
    return notes


def retried(run: Run) -> list[Fact]:
    """Name the retries that were made of a run, the latest first."""
    if not run.retries:
        return []
    latest, *before = map(retry_in_brief, reversed(run.retries))
    return [Fact("Retried", latest, details=[Fact("Earlier", parts) for parts in before])]


def retry_in_brief(retry: Retry) -> list[Part]:
    if not retry.id:
        return [f"as a run that you may not see ({retry.state}), at ", retry.created_at]
    how = "from the failed step, as run " if retry.from_failure else "as run "
    return [how, RunId(retry.id), f" ({retry.state}), by {retry.requester} at ", retry.created_at]


def unfinished_work(run: Run) -> list[Fact]:
    """Name the nodes that an ended run may have left busy, or half done."""
    if not run.state.final:
        return []
    facts = []
    if busy := run.busy_nodes:
        facts.append(Fact("Nodes that may still be busy", [Names(busy)], "warn", public=True))
    if run.perhaps_half_done and not run.parent:
        facts.append(half_done(run))
    elif names := _left_unknown(run):
        why = "; the plan stopped early, so they are unknown even if their steps passed"
        which = Names(names) if len(names) <= _MOST_GOOD_NAMES else count_nodes(len(names))
        facts.append(Fact(_HALF_DONE, [which, why], "warn"))
    return facts


def passed_over(run: Run) -> list[Fact]:
    """Name the `skipped` nodes that no failure accounts for, and say why they were skipped."""
    facts, left_out = [], set(run.rollout.left_out if run.rollout else ())
    if left_out:
        why = "; they were disconnected, or apart from a disconnected node"
        facts.append(Fact("Left out", [Names(sorted(left_out)), why], "warn", public=True))
    skipped = [n for n, now in run.nodes.items() if now is Outcome.SKIPPED and n not in left_out]
    if skipped and run.must_run and (run.state is State.PARTIAL or run.rollout):
        why = f"; they did not get every step under must_run: {some_of(run.must_run)}"
        facts.append(Fact("Passed over", [Names(skipped), why], "warn", public=True))
    return facts


def not_reached(run: Run) -> list[Fact]:
    """Name the nodes of the waves that an ended rollout never ran."""
    stopped = run.rollout and run.state.final and run.state not in (State.SUCCEEDED, State.PARTIAL)
    untouched = nodes_by_outcome(run.nodes).get(Outcome.UNTOUCHED)
    if not (stopped and untouched and run.started_at):
        return []
    return [Fact("Not reached", [Names(untouched), "; the rollout ended first"], "warn")]


def _left_unknown(run: Run) -> list[str]:
    """List the nodes that are `unknown` only because the plan did not get to its end."""
    if run.state is State.PARTIAL and not run.rollout:
        return []
    busy = set(run.busy_nodes)
    unknown = nodes_by_outcome(run.nodes).get(Outcome.UNKNOWN, [])
    return [node for node in unknown if node not in busy]


def half_done(run: Run) -> Fact:
    """Warn of the `ok` nodes of a plan that stopped early, and say how a retry reaches them."""
    names = run.perhaps_half_done
    which = Names(names) if len(names) <= _MOST_GOOD_NAMES else f"the {len(names):,} that are ok"
    how = "; the plan stopped early, so a retry of the unknown nodes takes these too"
    return Fact(_HALF_DONE, [which, how], "warn")


def waiting(run: Run, wait: Wait) -> Fact:
    """Say why a run does not start, or why a running one does not go on."""
    label = "Held" if run.state is State.RUNNING else "Waiting"
    if run.queue_position:
        label += f" at position {run.queue_position}"
    no_bolt = run.state is State.RUNNING and wait.kind == "worker"
    tone: Tone = "warn" if no_bolt or wait.kind == "orchestrator" else "plain"
    return Fact(label, _wait_reason(wait), tone, public=True)


def wait_text(wait: Wait, when: Callable[[datetime], str] = utc) -> str:
    """Say what a run waits for, in a table's cell, a banner or a longer sentence."""
    return as_text(Fact("", _wait_reason(wait)), 0, when)


def wait_in_brief(wait: Wait) -> str:
    """Say what a run waits for, leaving out what a page's banner says of an outage."""
    return wait.detail.partition(":")[0] if wait.kind == "orchestrator" else wait.detail


def _wait_reason(wait: Wait) -> list[Part]:
    if wait.holder and wait.holder in wait.detail:
        before, _, after = wait.detail.partition(wait.holder)
        return [before, RunId(wait.holder), after]
    if wait.since:
        return ["since ", wait.since, ", ", wait.detail]
    return [wait.detail]


def held(run: RunSummary) -> list[Fact]:
    """Say so if a run that is running cannot go on, since its state alone would look healthy."""
    wait = run.waiting_for
    if (
        run.state is not State.RUNNING
        or wait is None
        or not (wait.kind in _HOLDS or wait.for_a_time)
    ):
        return []
    since: list[Part] = ["since ", wait.since, ", "] if wait.since else []
    return [Fact("Held", [*since, wait_in_brief(wait)], "warn")]


def run_facts(run: Run) -> list[Fact]:
    """Say who asked for a run and why, who approved it, and when and on which code it ran."""
    guess = attribution(run)
    facts = [Fact("Requester", [f"{run.requester} ({guess})" if guess else run.requester])]
    if run.reason:
        facts.append(Fact("Reason", [run.reason]))
    if run.schedule:
        facts.append(Fact("Schedule", [run.schedule]))
    facts += selection_facts(run.selection) + time_facts(run)
    if run.parent:
        facts.append(Fact("Part of", ["rollout ", RunId(run.parent)]))
    if run.retry_of:
        facts.append(Fact("Retry of", [RunId(run.retry_of)]))
    if run.from_failure:
        facts.append(Fact("Goes on from", _origin(run)))
    code: list[Part] = [f"{run.environment}, revision {run.revision}"]
    if run.code_published_at:
        code += [", published ", run.code_published_at]
    facts.append(Fact("Code", code))
    facts.append(Fact("Submitted", [run.created_at]))
    if run.approvals_needed:
        facts.append(approvals_needed(run))
    for approval in run.approvals:
        comment = f": {approval.comment}" if approval.comment else ""
        facts.append(Fact("Approved by", [approval.user, ", at ", approval.at, comment]))
    if run.started_at:
        facts.append(Fact("Started", [run.started_at, f", and {_time_run(run, run.started_at)}"]))
    elif run.finished_at:
        facts.append(Fact("Ended", [run.finished_at, ", without starting"]))
    if failed_everywhere(run):
        facts.append(Fact("State", [f"{run.state}, since the plan itself did not fail"]))
    facts += _recovery(run)
    if run.cancelled_by and run.state.final:
        facts.append(Fact("Cancel asked by", [run.cancelled_by]))
    if run.plan_jobs:
        facts.append(Fact("PE plan jobs", [Names(run.plan_jobs)]))
    return facts


def selection_facts(selection: Selection | None) -> list[Fact]:
    """Say how the nodes were found, and how many of those that matched were left out."""
    if selection is None:
        return []
    facts = [Fact("Selected by", ["; ".join(selection.by)])]
    if selection.left_out:
        counts = ", ".join(each.describe() for each in selection.left_out)
        facts.append(Fact("Matched but left out", [counts], "warn"))
    return facts


def time_facts(subject: RunSummary | TimingPreview) -> list[Fact]:
    """Say between which times, and in which window, a run may start."""
    given = {
        "Not before": subject.not_before,
        "No start after": subject.not_after,
        "Window": subject.window,
    }
    return [Fact(label, [value]) for label, value in given.items() if value]


def _origin(run: Run) -> list[Part]:
    if (failed := run.goes_on_from) is None:
        return ["the failed step of a run that is no longer kept"]
    step, title = failed.step.number, step_title(failed.step.name, failed.step.description)
    return [StepId(failed.run, step), f", {title}, which failed in run ", RunId(failed.run)]


def _recovery(run: Run) -> list[Fact]:
    """Say whether a running plan would outlive its worker, and how often it has."""
    facts = []
    if run.recoverable:
        facts.append(Fact("Recoverable", ["yes; if its worker stops, another worker continues it"]))
    elif run.recoverable is not None:
        why = f"no, since {run.unrecoverable}; if its worker dies, it is lost"
        facts.append(Fact("Recoverable", [why], "warn"))
    if run.recoveries:
        facts.append(Fact("Recoveries", [str(run.recoveries)]))
    return facts


def rollout_facts(run: Run) -> list[Fact]:
    """Say how far a rollout has got. Any other run has no such facts."""
    if run.rollout is None:
        return []
    waves = run.rollout.waves
    begun = [wave for wave in waves if wave.run or wave.skipped]
    return [Fact("Waves begun", [f"{len(begun)} of {len(waves)}; {budget(run, run.rollout)}"])]


def budget(run: RunSummary, rollout: Rollout) -> str:
    """Say how much of its budget a rollout has used, and why if that is more than has failed."""
    used = f"failures: {rollout.failures}, of {rollout.max_failures} allowed"
    if rollout.failures > run.node_counts.get(Outcome.FAILED, 0):
        used += " (every node that a wave did not finish counts)"
    for wave in rollout.waves:
        if wave.check_state and wave.check_state.final and wave.check_state is not State.SUCCEEDED:
            check = f"the health check after wave {wave.number}"
            how = f"ended as {wave.check_state}"
            if wave.check_failures:
                how = f"failed on {count_nodes(wave.check_failures)}"
            return f"{check} {how}; the waves' own {used}"
    return used


def attribution(run: RunSummary) -> str | None:
    """Say which PE user seems to have launched a run from the console."""
    if run.attributed_to == "unknown":
        return "PE user unknown"
    return f"probably {run.attributed_to}" if run.attributed_to else None


def node_counts(counts: Mapping[Outcome, int]) -> str:
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome if counts.get(outcome))


def nodes_by_outcome(nodes: Mapping[str, Outcome]) -> dict[Outcome, list[str]]:
    """Group nodes by their outcome, leaving out the outcomes that no node has."""
    groups = {outcome: [node for node in nodes if nodes[node] is outcome] for outcome in Outcome}
    return {outcome: names for outcome, names in groups.items() if names}


def node_facts(run: Run) -> list[Fact]:
    """Name a run's nodes by outcome. Many good ones are only counted, and come last."""
    groups = nodes_by_outcome(run.nodes)
    good = groups.pop(Outcome.OK, [])
    facts = [Fact(f"Nodes {outcome}", [Names(nodes)]) for outcome, nodes in groups.items()]
    if good:
        many = len(good) > _MOST_GOOD_NAMES
        label = f"Nodes {node_outcome(run, Outcome.OK)}"
        facts.append(Fact(label, [str(len(good)) if many else Names(good)]))
    return facts


def params_in_brief(run: Run) -> dict[str, Any]:
    """Count a long list of a run's own nodes. Until it starts, people may have to approve them."""

    def in_brief(value: Any) -> Any:
        many = run.started_at and isinstance(value, list) and len(value) > _MOST_GOOD_NAMES
        if many and all(isinstance(item, str) and item in run.nodes for item in value):
            return f"({count_nodes(len(value))})"
        return value

    return {name: in_brief(value) for name, value in run.params.items()}


def result_in_brief(run: Run) -> str | None:
    """Count the nodes of a long ResultSet that the plan returned. Other results are shown."""
    items = run.result
    many = isinstance(items, list) and len(items) > _MOST_GOOD_NAMES
    if many and all(isinstance(item, dict) and {"target", "status"} <= set(item) for item in items):
        return f"a ResultSet of {count_nodes(len(items))}"
    return None


def count_nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"


def step_title(name: str, description: str | None) -> str:
    """Name a step on one line, as the plan describes it and by its task."""
    described = " ".join((description or "").split())
    return f"{described} ({name})" if described and described != name else name


def plain_error(message: str) -> str:
    """Say what PE's message about a disconnected node means. The node is named beside it."""
    return _NOT_CONNECTED.sub(
        "the node is offline: its agent is not connected to the PCP broker", message
    )


def node_errors(run: Run) -> Iterator[tuple[str, str]]:
    """Yield each failed node and its message, from the ResultSet in a run's error or result."""
    in_error = run.error.details.get("result_set") if run.error else None
    results = in_error or run.result
    for result in results if isinstance(results, list) else ():
        match result:
            case {"target": str(node), "value": {"_error": {"msg": str(message)}}} if node:
                yield node, message


def _time_run(run: Run, started_at: datetime) -> str:
    if run.finished_at:
        return f"ran for {_time_between(started_at, run.finished_at)}"
    # Whole seconds, since an open page would otherwise flicker.
    seconds = int((datetime.now(UTC) - started_at).total_seconds())
    return f"has run for {format_duration(max(0, seconds))}"


def _time_between(start: datetime, end: datetime) -> str:
    return format_duration(max(0, (end - start).total_seconds()))


# Freezes


def exceptions_still_held(freezes: Sequence[Freeze]) -> list[str]:
    """Say so if a wrapper that one freeze excepts is held by another."""
    held = (
        f"{name} is still held by freeze {other.id} of {other.user}"
        for freeze in freezes
        for name in freeze.except_wrappers
        for other in freezes
        if other.covers(name, freeze.environment or other.environment or "")
    )
    return list(dict.fromkeys(held))


# Wrappers


def wrapper_facts(wrapper: WrapperInfo) -> list[Fact]:
    """Say what a wrapper may do, and what a run of it needs."""
    facts = [
        Fact("Nodes", [_allowed_nodes(wrapper)]),
        Fact("Environments", [", ".join(wrapper.environments)]),
        Fact("Timeout", [format_duration(wrapper.timeout_seconds)]),
    ]
    if wrapper.select:
        facts.append(Fact("Select by", [", ".join(wrapper.select)]))
    if wrapper.inventory:
        facts.append(Fact("Inventory", [f"{wrapper.inventory}, whose groups may be named"]))
    if wrapper.window:
        facts.append(Fact("Window", [f"{wrapper.window}; outside it, a run waits"]))
    if wrapper.priority is not Priority.NORMAL:
        facts.append(Fact("Priority", [str(wrapper.priority)]))
    if wrapper.max_concurrent:
        facts.append(Fact("Runs at once", [str(wrapper.max_concurrent)]))
    if wrapper.exclusive:
        facts.append(Fact("Exclusive", ["it locks its nodes against other exclusive runs"]))
    if wrapper.is_rollout:
        facts.append(Fact("Rollout", ["in waves, in the order that you give the nodes"]))
    needs = []
    if wrapper.require_reason:
        needs.append("a reason")
    if wrapper.confirm:
        needs.append("a confirmed preview")
    if needs:
        facts.append(Fact("Needs", [" and ".join(needs)]))
    if wrapper.approvals_needed:
        facts.append(approvals_needed(wrapper))
    return facts


def param_need(param: ParamInfo, quote: Callable[[Any], str]) -> str:
    """Say whether a parameter has to be given. `quote` writes its default."""
    if param.required:
        return "required"
    return "optional" if param.default is None else f"default {quote(param.default)}"


def _allowed_nodes(wrapper: WrapperInfo) -> str:
    allowed = list(wrapper.nodes)
    if wrapper.nodes_query:
        allowed.append(f"those of the query {wrapper.nodes_query}")
    if allowed and wrapper.max_nodes:
        allowed.append(f"{wrapper.max_nodes} at most")
    return ", ".join(allowed) or "none"
