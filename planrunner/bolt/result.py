"""What Bolt prints when a plan ends."""

import json
import signal
from collections.abc import Iterator
from typing import Any

from planrunner.bolt.launcher import Exit
from planrunner.errors import PlanrunnerError
from planrunner.printable import printable

_NODE_RESULT = {"target", "action", "status", "value"}


class NoResultError(PlanrunnerError):
    """Bolt ended without saying how the plan went."""


def read_value(ended: Exit) -> Any:
    """Return the plan's value or error, or raise NoResultError."""
    if ended.code < 0:
        raise NoResultError(f"Bolt was killed: {signal.strsignal(-ended.code)}")
    if ended.stdout_size > len(ended.stdout):
        raise NoResultError(
            f"Bolt exited with {ended.code}, but its result of {ended.stdout_size:,} bytes is over"
            f" the limit of {len(ended.stdout):,} and was not read"
        )
    # The result is one line, and the last: a plan's Ruby functions may print before it.
    last_line = ended.stdout.rstrip().rpartition(b"\n")[2]
    try:
        return json.loads(last_line.decode(errors="replace"))
    except (ValueError, RecursionError):
        raise NoResultError(f"Bolt exited with {ended.code} and printed no result") from None


def last_words(ended: Exit) -> str:
    """Return the end of Bolt's output, where Ruby reports a crash and Bolt a bad project."""
    text = ended.stderr_tail + (ended.stdout if len(ended.stdout) < 2000 else b"")
    return printable(text.decode(errors="replace")).strip()


def failed_targets(value: Any) -> Iterator[str]:
    """Yield the target of each failed node result, at any depth of a plan's value."""
    if isinstance(value, dict) and value.keys() >= _NODE_RESULT:
        if value["status"] == "failure":
            yield str(value["target"])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from failed_targets(item)
