"""How a run ended, judged from Bolt's exit and from what the gateway saw."""

from collections.abc import Mapping
from typing import Any

from planrunner.bolt.launcher import Exit
from planrunner.bolt.result import (
    CutResultError,
    NoResultError,
    failed_targets,
    last_words,
    read_value,
)
from planrunner.duration import format_duration
from planrunner.model import Outcome, RunError, State, Verdict
from planrunner.policy.masking import Masker

_HEAD = 16 * 1024
# These errors arose in the gateway or in Bolt, and say nothing against what PE reported.
_NOT_THE_NODES = ("planrunner/", "puppetlabs.tasks/exception-error")


def judge(ended: Exit, seen: Mapping[str, Outcome], masker: Masker) -> Verdict:
    """Bolt's exit 0 means only that the plan returned, so the nodes decide whether it succeeded."""
    try:
        value = read_value(ended)
    except CutResultError as error:
        value = _cut_value(ended, str(error), masker)
    except NoResultError as error:
        return failure("no-result", str(error), output=masker.text(last_words(ended)))
    reported = set(failed_targets(value))
    # A later step, such as a clean-up, must not hide a failure that the plan itself reports.
    blamed = {node for node, kind in reported if not kind.startswith(_NOT_THE_NODES)}
    nodes = {node: Outcome.FAILED for node in blamed if seen.get(node) is Outcome.OK}
    if ended.code != 0:
        return Verdict(state=State.FAILED, error=_bolts_error(value, masker), nodes=nodes)
    # Only nodes that a step named are seen, so an untouched one is one whose job was refused.
    flawed = reported or set(seen.values()) - {Outcome.OK}
    state = State.PARTIAL if flawed else State.SUCCEEDED
    return Verdict(state=state, result=masker.value(value), nodes=nodes)


def failure(kind: str, message: str, **details: Any) -> Verdict:
    error = RunError(kind=f"planrunner/{kind}", msg=message, details=details)
    return Verdict(state=State.FAILED, error=error)


def timed_out(timeout: float) -> Verdict:
    message = f"the run passed its timeout of {format_duration(timeout)}"
    return Verdict(state=State.TIMED_OUT, error=RunError(kind="planrunner/timed-out", msg=message))


def _cut_value(ended: Exit, message: str, masker: Masker) -> dict[str, Any]:
    """Stand for a result or an error that is too large to keep."""
    head = ended.stdout[:_HEAD]
    details = {
        "head": masker.cut_text(head.decode(errors="replace")),
        "cut_bytes": ended.stdout_size - len(head),
    }
    return {"kind": "planrunner/result-cut", "msg": message, "details": details}


def _bolts_error(value: Any, masker: Masker) -> RunError:
    stated = value if isinstance(value, dict) else {"details": {"value": value}}
    details = stated.get("details") or {}
    return RunError(
        kind=masker.text(str(stated.get("kind", "planrunner/bolt-failed"))),
        msg=masker.text(str(stated.get("msg", "Bolt failed"))),
        details=masker.value(details if isinstance(details, dict) else {"value": details}),
    )
