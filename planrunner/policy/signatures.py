"""Comparing a wrapper with its plan's signature from `bolt plan show`, or its task's metadata."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from planrunner.errors import suggest
from planrunner.policy import types
from planrunner.policy.type_parser import Aliases, InnerSensitiveError, parse_type
from planrunner.policy.types import MismatchError, PuppetType
from planrunner.policy.wrappers import Param, Wrapper

PlanParameters = Mapping[str, Mapping[str, Any]]
"""A plan's parameters, each with `type`, `sensitive` and perhaps `default_value`."""


class Finding(NamedTuple):
    """A problem with a wrapper, and the path of the key in its file that is at fault."""

    location: tuple[str, ...]
    problem: str

    def __str__(self) -> str:
        return f"{'.'.join(self.location)}: {self.problem}"


def type_faults(wrapper: Wrapper, aliases: Aliases) -> Iterator[Finding]:
    """Find what is wrong with a wrapper's types once their aliases are resolved."""
    for name, param in wrapper.params.items():
        try:
            expected = parse_type(param.type, aliases)
            if param.has_default:
                expected.check(param.default)
        except ValueError as error:
            yield Finding(("params", name, "type"), str(error))
        except MismatchError as error:
            yield Finding(("params", name, "default"), f"it {error}; change it or the type")


def mismatches(wrapper: Wrapper, signature: PlanParameters, aliases: Aliases) -> Iterator[Finding]:
    """Find where a wrapper disagrees with its plan's signature, so that runs would fail or leak.

    The wrapper must have no type faults.
    """
    into = [wrapper.nodes.into] if wrapper.nodes.into else []
    places: dict[str, tuple[str, ...]] = dict.fromkeys(into, ("nodes", "into"))
    places |= {name: ("fixed", name) for name in wrapper.fixed}
    places |= {name: ("params", name) for name in wrapper.params}
    for name, place in places.items():
        if name not in signature:
            fix = suggest(name, signature)
            yield Finding(place, f"the {wrapper.kind} has no such parameter; {fix}")
        elif problem := _mismatch(wrapper, name, signature[name], aliases):
            yield Finding(place, problem)
    for name, declared in signature.items():
        if name not in places and needs_value(declared, aliases):
            problem = f"it needs a value for {name} ({declared['type']})"
            yield Finding((wrapper.kind,), f"{problem}; add it under params or fixed")


def task_parameters(metadata: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the parameters in a task's metadata, in the form of a plan's."""
    parameters = {}
    for name, stated in (metadata.get("parameters") or {}).items():
        source, sensitive = str(stated.get("type") or "Data"), bool(stated.get("sensitive"))
        declared = {"type": f"Sensitive[{source}]" if sensitive else source, "sensitive": sensitive}
        if "default" in stated:
            declared["default_value"] = stated["default"]
        if "description" in stated:
            declared["description"] = str(stated["description"])
        parameters[name] = declared
    return parameters


def task_mismatches(
    wrapper: Wrapper, metadata: Mapping[str, Any], aliases: Aliases
) -> Iterator[Finding]:
    """Find where a `task:` wrapper disagrees with its task's metadata, as `mismatches` does."""
    signature, targets = task_parameters(metadata), wrapper.target_param or ""
    if targets in signature and needs_value(signature[targets], aliases):
        problem = f"the task has a parameter {targets} of its own, and this one holds its nodes"
        yield Finding(("params", targets), f"{problem}; give those another name")
    if metadata.get("parameters") is None:  # so it takes any
        signature = {name: {"type": "Data"} for name in (*wrapper.params, *wrapper.fixed)}
    yield from mismatches(wrapper, signature | {targets: {"type": "TargetSpec"}}, aliases)


def task_warnings(wrapper: Wrapper, metadata: Mapping[str, Any]) -> Iterator[Finding]:
    """Find the secrets that PE would show, since only a task's metadata makes it hide one."""
    hidden = [name for name, each in task_parameters(metadata).items() if each["sensitive"]]
    for name, param in wrapper.params.items():
        if param.sensitive and name not in hidden:
            fix = """add "sensitive": true to it in the task's metadata"""
            yield Finding(("params", name), f"PE will show this secret in its job; {fix}")


def warnings(wrapper: Wrapper, aliases: Aliases | None) -> Iterator[Finding]:
    """Find patterns in a wrapper's types that accept more than their author probably meant."""
    for name, param in wrapper.params.items():
        for each in types.within(parse_type(param.type, aliases)):
            if not isinstance(each, types.Pattern):
                continue
            for source in filter(_has_line_anchors, each.expressions):
                problem = f"^ and $ in /{source}/ match at each line, so a value can carry"
                yield Finding(("params", name, "type"), rf"{problem} other lines; use \A and \z")


def _has_line_anchors(expression: str) -> bool:
    """Tell whether a regular expression has ^ or $ outside its escapes and character classes."""
    bare = re.sub(r"\\.|\[\^?\]?(\\.|\[:\w+:\]|[^]])*\]", "", expression)
    return "^" in bare or "$" in bare


def sensitive_in(signature: PlanParameters) -> set[str]:
    """Name the parameters that a plan or task takes as secrets."""
    types_of = {name: str(declared["type"]) for name, declared in signature.items()}
    return {name for name, source in types_of.items() if re.search(r"\bSensitive\b", source)}


def plans_type(declared: Mapping[str, Any], aliases: Aliases) -> PuppetType | None:
    """Return a plan's own type, or None if it is one that we cannot check."""
    try:
        return parse_type(str(declared["type"]), aliases)
    except ValueError:
        return None


def needs_value(declared: Mapping[str, Any], aliases: Aliases) -> bool:
    """Tell whether a plan's parameter must be given: it has no default, and refuses undef."""
    # Puppet gives a parameter that accepts undef that value when it is left out.
    expected = plans_type(declared, aliases)
    optional = expected.accepts(None) if expected else str(declared["type"]).startswith("Optional[")
    return "default_value" not in declared and not optional


def _mismatch(
    wrapper: Wrapper, name: str, declared: Mapping[str, Any], aliases: Aliases
) -> str | None:
    theirs, param, kind = declared["type"], wrapper.params.get(name), wrapper.kind
    try:
        parse_type(str(theirs), aliases)
    except InnerSensitiveError:
        return f"Bolt accepts no value for {theirs}; make it a plain Sensitive[T] in the {kind}"
    except ValueError:
        pass
    secret_here = param.sensitive if param else name in wrapper.fixed
    if sensitive_in({name: declared}) and not secret_here:
        return f"the {kind}'s type is {theirs}, so this would show a secret; declare it {theirs}"
    if (expected := plans_type(declared, aliases)) is None:
        return None
    if param is None:
        return _refuses(expected, theirs, [wrapper.fixed.get(name, ["node"])], kind, hidden=True)
    return _param_mismatch(param, declared, expected, aliases, kind)


def _param_mismatch(
    param: Param, declared: Mapping[str, Any], expected: PuppetType, aliases: Aliases, kind: str
) -> str | None:
    ours = parse_type(param.type, aliases)
    theirs, options = declared["type"], ours.alternatives()
    if ours.accepts(None) and not param.has_default and needs_value(declared, aliases):
        return f"callers may leave it out, and the {kind} needs it; declare it {theirs}"
    if not (ours.kinds() - {type(None)}) & expected.kinds():
        return f"no value of it is a {theirs}, which the {kind} expects; declare it {theirs}"
    free_text = any(
        isinstance(option, types.String | types.Kind) and str in option.kinds()
        for option in options
    )
    if free_text and types.takes_targets(expected) and not types.takes_targets(ours):
        return f"the {kind} takes it as targets, and any text could pass; declare it {theirs}"
    choices = [c for option in options if isinstance(option, types.Enum) for c in option.choices]
    defaults = [param.default] if param.has_default else []
    return _refuses(expected, theirs, [*choices, *defaults], kind, hidden=param.sensitive)


def _refuses(
    expected: PuppetType, source: str, values: list[Any], kind: str, *, hidden: bool
) -> str | None:
    """`hidden` is for values that callers are never shown, since they may read this."""
    for value in values:
        # The wrapper's author may name targets in any way that Bolt takes.
        if not (expected.accepts(value) or (types.takes_targets(expected) and value is not None)):
            shown = "its value" if hidden else repr(value)
            return f"the {kind} expects {source}, and would refuse {shown}; change one of them"
    return None
