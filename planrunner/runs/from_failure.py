"""Whether a failed run can go on from the step that failed, and the new run that does it."""

from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy import Connection

from planrunner.errors import ConflictError, InvalidError, some_of
from planrunner.model import UNDONE, Outcome, Run, State
from planrunner.policy.wrappers import Wrapper
from planrunner.runs import releases
from planrunner.runtime.vault import Vault
from planrunner.store import history, jobs, journals, rollouts, runs, steps, workers
from planrunner.store.runs import NewRun
from planrunner.wire import FromFailure

_INSTEAD = "`retry --failed` runs the whole plan again on the nodes that failed"


@dataclass(frozen=True)
class FailurePoint:
    """Where a failed run, or a halted rollout, stopped."""

    run: str
    """The run whose journal is replayed. In a rollout, it is the half-done wave's."""
    revision: str
    code_published_at: float | None
    wave: list[str] | None = None
    was_canary: bool = False
    later_nodes: tuple[str, ...] = ()


def find_point(conn: Connection, run: Run) -> FailurePoint:
    """Return where an ended run could go on from. Raises ConflictError if there is no such step."""
    failed = runs.row(conn, history.last_part(conn, run.id))
    wave = next((w for w in run.rollout.waves if w.run == failed.id), None) if run.rollout else None
    refusal = partial(_refusal, instead=_instead(run))
    if run.state is not State.FAILED:
        raise refusal(f"it is {run.state}, so no failed step ended its plan")
    if run.rollout and wave is None:
        raise refusal("no wave's plan failed, so none is half done")
    if not failed.failed_step and not failed.unrecoverable:
        raise refusal(
            "no uncaught failure of its last step ended the plan, so it is past that point"
        )
    if failed.unrecoverable:
        raise refusal(f"it is not safe to replay, since {failed.unrecoverable}")
    point = FailurePoint(failed.id, failed.revision, failed.code_published_at)
    unknown = {node for job in jobs.of_run(conn, failed.id) for node in job.busy_nodes}
    if wave:
        names = rollouts.nodes_of_wave(conn, run.id, wave.number)
        later = [node for each in rollouts.wave_nodes(conn, run.id)[wave.number :] for node in each]
        point = replace(point, wave=names, was_canary=wave.canary, later_nodes=tuple(later))
        unknown |= history.unknown_outside(conn, run.id, failed.id)
    if unknown:
        raise refusal(f"these nodes are unknown, so check them: {some_of(sorted(unknown))}")
    return point


def require_possible(conn: Connection, retried: str, point: FailurePoint) -> None:
    """Raise ConflictError unless a run could go on from that point now."""
    gone_on = history.going_on_from(conn, retried)
    has_journal = journals.header(conn, point.run) is not None
    if gone_on and not (has_journal and all(each.state.final for each in gone_on)):
        message = (
            f"run {gone_on[-1].id} goes on from this failure, and its state is {gone_on[-1].state}"
        )
        if (latest := history.retries(conn, retried)[-1]) != gone_on[-1]:
            message += f"; the latest retry is run {latest.id}, whose state is {latest.state}"
        elif latest.state.final and latest.state is not State.SUCCEEDED:
            message += "; retry that run instead"
        raise ConflictError("already-retried", message)
    if not has_journal:
        raise _refusal("its journal is no longer kept, as after retention.journals or a restore")
    if why := overtaken(conn, point.run):
        raise _refusal(why, "see that run's status before you retry")
    releases.require_no_older_worker(conn, "start the plan at its first step")
    if not all(each.guarded or each.draining for each in workers.living(conn).values()):
        raise _refusal("a worker has only the plain launcher, which cannot replay")


def overtaken(conn: Connection, failed_run: str) -> str | None:
    """Say so if the steps that a replay would skip can no longer be relied on."""
    if other := history.overtaken_by(conn, failed_run):
        return f"run {other} has worked on its nodes since, and may have undone its earlier steps"
    return None


def going_on(run: NewRun, wrapper: Wrapper, point: FailurePoint) -> NewRun:
    """Make a checked request into the run that goes on from a point. Raises ConflictError."""
    if not wrapper.recover:
        raise _refusal("its wrapper says recover: false")
    if (wrapper.rollout is None) != (point.wave is None):
        raise _refusal("its wrapper's rollout has been added or removed since")
    plan_input = run.plan_input.model_copy(update={"from_failure": True})
    run = replace(run, replays=point.run, plan_input=plan_input)
    if not (wrapper.rollout and run.rollout and point.wave):
        return run
    allowed = {node for wave in run.waves for node in wave}
    if gone := [node for node in point.wave if node not in allowed]:
        raise _refusal(f"the wrapper's query no longer finds {some_of(gone)}")
    later = [node for node in point.later_nodes if node in allowed]
    later_waves = wrapper.rollout.model_copy(update={"canary": 0}).split(later) if later else []
    spec = run.rollout.model_copy(update={"canary": point.was_canary})
    return replace(run, rollout=spec, waves=[point.wave, *later_waves])


def require_same_input(conn: Connection, vault: Vault, run: NewRun) -> None:
    """Raise InvalidError unless the plan would get just what it got in the failed run."""
    assert run.replays
    params = run.plan_input.params | ({run.rollout.param: run.waves[0]} if run.rollout else {})
    known = journals.header(conn, run.replays)
    if known is None or known.input_digest != vault.digest_input(run.terms.plan, params):
        message = (
            "a secret is not the one that the failed run had, or the wrapper now gives the plan"
        )
        raise InvalidError("parameters-differ", f"{message} other parameters")


def describe(conn: Connection, failed_run: str) -> FromFailure | None:
    """List what a replay of a failed run skips, and what it sends again."""
    if history.header(conn, failed_run) is None:  # retention has removed it
        return None
    number = runs.row(conn, failed_run, "failed_step").failed_step
    every, results = steps.of_run(conn, failed_run), steps.of_step(conn, failed_run, number)
    return FromFailure(
        run=failed_run,
        skipped=[step for step in every if step.number < number],
        step=next(step for step in every if step.number == number),
        nodes=[node for node, result in results.items() if result.kept.outcome is not Outcome.OK],
    )


def _instead(run: Run) -> str:
    """Name the retry that reaches every node which is not done."""
    outcomes = set(run.outcomes_for_retry.values())
    if flags := [f"--{outcome}" for outcome in UNDONE if outcome in outcomes]:
        return f"`retry {' '.join(flags)}` runs the whole plan again on the nodes that are not done"
    return "no node is left to retry"


def _refusal(why: str, instead: str = _INSTEAD) -> ConflictError:
    return ConflictError("not-from-failure", f"it cannot go on from its failure: {why}; {instead}")
