"""A first wrapper for a plan: closed to everyone, every node and every task."""

import json
from collections.abc import Mapping
from typing import Any

from planrunner.errors import PlanrunnerError
from planrunner.policy.fit import needs_value
from planrunner.policy.type_parser import Aliases, parse_type


def draft_wrapper(plan: str, shown: Mapping[str, Any], aliases: Aliases) -> str:
    """Write a wrapper's YAML. Raises PlanrunnerError if no caller could supply what is needed."""
    lines = [f"plan: {plan}"]
    if about := (shown.get("summary") or shown.get("description") or "").strip():
        lines.append(f"description: {_text(about.split(chr(10) * 2)[0])}")
    lines += ["allow: []            # the roles that may run it", "params:"]
    for name, declared in shown["parameters"].items():
        source, needed = str(declared["type"]), needs_value(declared, aliases)
        obstacle = _obstacle(source, aliases)
        if obstacle and needed:
            raise PlanrunnerError(f"no caller can supply {plan}'s parameter {name}: {obstacle}")
        if obstacle:
            lines.append(f"  # No caller can supply {name}: {' '.join(obstacle.split())}")
            continue
        if not needed and not parse_type(source, aliases).accepts(None):
            # Left out, it keeps the plan's default.
            source = source if declared.get("sensitive") else f"Optional[{source}]"
        fields = [f"type: {json.dumps(_one_line(source))}"]
        fields += [f"description: {_text(text)}" for text in [declared.get("description")] if text]
        lines.append(f"  {'' if needed else '# '}{name}: {{{', '.join(fields)}}}")
    return "\n".join(
        [
            *lines,
            "nodes: {match: []}   # globs for the nodes that it may touch",
            "tasks: []            # the tasks that it may send",
            "timeout: 1h\n",
        ]
    )


def _obstacle(source: str, aliases: Aliases) -> str | None:
    try:
        kinds = parse_type(source, aliases).kinds()
    except ValueError as error:
        return str(error)
    return None if kinds - {type(None)} else f"JSON cannot hold a {source}"


def _one_line(source: str) -> str:
    return source if "#" in source else " ".join(line.strip() for line in source.splitlines())


def _text(text: str) -> str:
    return json.dumps(" ".join(text.split()), ensure_ascii=False)
