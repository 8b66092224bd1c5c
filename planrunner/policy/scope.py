"""Which nodes a run may touch, and with which tasks."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from planrunner.errors import ForbiddenError, quoted, some_of
from planrunner.model import Terms
from planrunner.policy.targets import is_certname

# Commands, scripts, uploads and `apply` travel as these, and run anything as root.
_OPEN_ENDED = ("bolt_shim", "apply_helpers")


def is_protected(node: str, protected: Iterable[str]) -> bool:
    return any(fnmatchcase(node.rstrip("."), pattern) for pattern in protected)


def require_nodes(terms: Terms, nodes: Collection[str], touched: Collection[str] = ()) -> None:
    """Raise ForbiddenError unless a run that has `touched` some nodes may touch `nodes` too."""
    queried, patterns = set(terms.queried_nodes), terms.node_patterns
    outside = [
        node
        for node in nodes
        if not (
            is_certname(node) and (node in queried or any(fnmatchcase(node, p) for p in patterns))
        )
    ]
    if outside:
        ways = [*patterns, *([f"the {len(queried)} of its query"] if queried else [])]
        allowed = some_of(ways) or "no nodes, since it has no nodes.match"
        raise _refusal("node-not-allowed", outside, f"it allows {allowed}")
    if guarded := [n for n in nodes if n not in patterns and is_protected(n, terms.protected)]:
        why = "a protected node has to be in its nodes.match by exact name"
        raise _refusal("node-protected", guarded, why)
    if terms.max_nodes is not None and (count := len({*nodes, *touched})) > terms.max_nodes:
        message = f"the run would touch {count} nodes; the wrapper allows {terms.max_nodes}"
        raise ForbiddenError("too-many-nodes", message)


def require_task(terms: Terms, task: str) -> None:
    """Raise ForbiddenError unless the run may send `task`."""
    if terms.tasks is not None:
        allowed = task.removesuffix("::init") in (t.removesuffix("::init") for t in terms.tasks)
    else:
        allowed = task.lower().lstrip(":").partition("::")[0] not in _OPEN_ENDED
    if not allowed:
        message = f"the wrapper may not send the task {quoted(task)} unless its `tasks` lists it"
        raise ForbiddenError("task-not-allowed", message)


def _refusal(code: str, nodes: list[str], why: str) -> ForbiddenError:
    error = ForbiddenError(code, f"the wrapper may not touch {some_of(map(quoted, nodes))}; {why}")
    error.nodes = list(filter(is_certname, nodes[:100]))
    return error
