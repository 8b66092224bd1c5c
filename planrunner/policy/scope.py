"""Which nodes a run may touch, and with which tasks."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from planrunner.errors import ForbiddenError, quoted, some_of
from planrunner.model import Terms
from planrunner.policy.targets import is_certname

# Commands, scripts, uploads and `apply` travel as these, and run anything as root.
_OPEN_ENDED = ("bolt_shim", "apply_helpers")


def require_nodes(terms: Terms, nodes: Collection[str], touched: Collection[str] = ()) -> None:
    """Raise ForbiddenError unless a run that has `touched` some nodes may touch `nodes` too."""
    outside = [
        quoted(node)
        for node in nodes
        if not (is_certname(node) and any(fnmatchcase(node, p) for p in terms.node_patterns))
    ]
    if outside:
        allowed = some_of(terms.node_patterns) or "no nodes, since it has no nodes.match"
        message = f"the wrapper may not touch {some_of(outside)}; it allows {allowed}"
        raise ForbiddenError("node-not-allowed", message)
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
