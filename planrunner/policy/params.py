"""A caller's parameters, checked against a wrapper."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from planrunner.errors import InvalidError, quoted, suggest
from planrunner.jsontext import leaves
from planrunner.model import PlanInput
from planrunner.policy.masking import MASK
from planrunner.policy.targets import leaves_pcp, named_nodes
from planrunner.policy.types import MismatchError
from planrunner.policy.wrappers import Param, Wrapper


@dataclass(frozen=True)
class CheckedParams:
    plan_input: PlanInput
    shown: dict[str, Any]
    nodes: list[str]
    """The nodes that the target parameters name."""


def check_params(wrapper: Wrapper, given: Mapping[str, Any]) -> CheckedParams:
    """Check what a caller sent and fill in the rest. Raises InvalidError."""
    for name in given:
        _require_known(wrapper, name)
    values = {}
    for name, param in wrapper.params.items():
        if name in given:
            values[name] = _check_value(name, param, given[name])
        elif param.has_default:
            values[name] = param.puppet_type.check(param.default)
        elif param.required:
            message = f"parameter '{name}' ({param.type}) is required"
            raise InvalidError("missing-parameter", message)
    hidden = [name for name in values if wrapper.params[name].sensitive]
    secrets = [
        str(leaf)
        for leaf in leaves([values[name] for name in hidden])
        if leaf is not None and not isinstance(leaf, bool)
    ]
    return CheckedParams(
        plan_input=PlanInput(params=values | wrapper.fixed, secrets=secrets),
        shown=values | dict.fromkeys(hidden, MASK),
        nodes=list(dict.fromkeys([*named_nodes(values), *wrapper.fixed_nodes])),
    )


def _require_known(wrapper: Wrapper, name: str) -> None:
    if name in wrapper.fixed:
        raise InvalidError("fixed-parameter", f"parameter '{name}' is fixed by the wrapper")
    if name not in wrapper.params:
        message = f"unknown parameter {quoted(name)}; {suggest(name, wrapper.params)}"
        raise InvalidError("unknown-parameter", message)


def _check_value(name: str, param: Param, value: Any) -> Any:
    try:
        checked = param.puppet_type.check(value)
    except MismatchError as error:
        raise InvalidError("wrong-type", f"parameter '{name}' ({param.type}) {error}") from None
    if leaves_pcp(checked):
        raise InvalidError(
            "leaves-pcp",
            f"parameter '{name}' holds the word localhost or a URI such as ssh:// or local://;"
            " a plan that used it as a target would run outside PCP, so reword it",
        )
    return checked
