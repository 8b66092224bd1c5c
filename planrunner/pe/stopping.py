"""Ending, in PE, what a run has left there."""

from collections.abc import Awaitable, Callable

from planrunner.model import Job, JobState, Outcome, State, Verdict
from planrunner.pe.https import HugeReplyError, PeRefusedError
from planrunner.pe.orchestrator import Orchestrator, job_state, node_outcomes


async def stop_job(
    pe: Orchestrator,
    job: Job,
    *,
    force: bool,
    record: Callable[[Job], Awaitable[None]],
    note: Callable[[str], Awaitable[None]],
) -> None:
    """Stop a job unless it has ended or is stopping, and record each thing learned on the way.

    It is safe to repeat. Raises PeError.
    """
    path = f"jobs/{job.pe_job}"
    state = job_state(await pe.ask(path, patient=False))
    unasked = JobState.STOPPING not in (state, job.state)
    if not state.ended and (unasked or (force and not job.force_tried)):
        if not await _stop(pe, job, force):
            await note(f"this PE has no forced stop, so the tasks of PE job {job.pe_job} run on")
        job = job.changed(JobState.STOPPING, {}, Outcome.UNKNOWN)
        job = job.model_copy(update={"force_tried": force})
        await record(job)
        state = job_state(await pe.ask(path, patient=False))
    try:
        nodes = await pe.ask(f"{path}/nodes", patient=False)
    except HugeReplyError:
        nodes = await pe.ask(f"{path}/report", patient=False)
    state = state if state.ended else JobState.STOPPING
    await record(job.changed(state, node_outcomes(nodes), Outcome.UNKNOWN))


async def _stop(pe: Orchestrator, job: Job, force: bool) -> bool:
    """Return False if force was wanted, and PE is too old to know it."""
    if force:
        try:
            await pe.command("stop", {"job": job.pe_job, "force": True})
            return True
        except PeRefusedError as error:
            if error.status != 400:
                raise
    await pe.command("stop", {"job": job.pe_job})
    return not force


async def finish_plan_job(pe: Orchestrator, name: str, verdict: Verdict) -> None:
    """Close a plan job, which PE would otherwise show as running for ever. Raises PeError."""
    result = verdict.error.model_dump() if verdict.error else verdict.result
    status = "success" if verdict.state in (State.SUCCEEDED, State.PARTIAL) else "failure"
    body = {"plan_job": name, "result": "" if result is None else result, "status": status}
    try:
        await pe.command("plan_finish", body)
    except PeRefusedError as error:  # for good if a restart of PE has closed it already
        if error.passing:
            raise
