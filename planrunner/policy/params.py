"""A caller's parameters, checked against a wrapper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planrunner.errors import InvalidError, quoted, suggest
from planrunner.jsontext import leaves
from planrunner.model import PlanInput
from planrunner.policy.masking import MASK, Masker
from planrunner.policy.targets import Targets, leaves_pcp, named_nodes
from planrunner.policy.type_parser import Aliases, parse_type
from planrunner.policy.types import MismatchError
from planrunner.policy.wrappers import Wrapper


@dataclass(frozen=True)
class CheckedParams:
    plan_input: PlanInput
    shown: dict[str, Any]
    nodes: list[str]
    """The nodes that the target parameters name."""
    leaving_pcp: str | None
    """A parameter whose value would take Bolt off PCP, if the plan used it as a target."""

    def require_pcp(self) -> None:
        """Raise InvalidError unless the values are safe without the transport guard."""
        if self.leaving_pcp:
            raise InvalidError(
                "leaves-pcp",
                f"parameter '{self.leaving_pcp}' holds the word localhost, or names a transport"
                " such as ssh:// or local://; a plan that used it as a target would run outside"
                " PCP, so reword it",
            )


def check_params(
    wrapper: Wrapper,
    given: Mapping[str, Any],
    aliases: Aliases | None = None,
    queried: Sequence[str] = (),
) -> CheckedParams:
    """Check what a caller sent and fill in the rest. Raises InvalidError."""
    for name in given:
        _require_known(wrapper, name)
    values = {}
    for name, param in wrapper.params.items():
        expected = parse_type(param.type, aliases)
        try:
            if name in given or param.has_default:
                values[name] = expected.check(given.get(name, param.default))
            elif not expected.accepts(None):
                message = f"parameter '{name}' ({param.type}) is required"
                raise InvalidError("missing-parameter", message)
        except MismatchError as error:
            raise InvalidError("wrong-type", f"parameter '{name}' ({param.type}) {error}") from None
    if wrapper.nodes.into:
        values[wrapper.nodes.into] = Targets(queried)
    hidden = [name for name, param in wrapper.params.items() if param.sensitive and name in values]
    secrets = _secrets([values[name] for name in hidden])
    masker = Masker(secrets)
    for name in values if wrapper.approval else ():
        # The caller chooses the secret, and so could choose what an approver does not see.
        if name not in hidden and masker.value(values[name]) != values[name]:
            message = f"parameter '{name}' holds part of a secret, so approvers could not read it"
            raise InvalidError("secret-in-plain-value", message)
    return CheckedParams(
        plan_input=PlanInput(params=values | wrapper.fixed, secrets=secrets),
        shown={name: MASK if name in hidden else masker.value(v) for name, v in values.items()},
        nodes=list(dict.fromkeys([*named_nodes(values), *wrapper.fixed_nodes])),
        leaving_pcp=next((name for name in given if leaves_pcp(values[name])), None),
    )


def masker_for(wrapper: Wrapper, given: Mapping[str, Any]) -> Masker:
    """Mask the secrets of a request that was refused, also where they were read as certnames."""
    secrets = _secrets([given.get(name) for name, p in wrapper.params.items() if p.sensitive])
    return Masker([*secrets, *map(str.lower, secrets)])


def _secrets(values: list[Any]) -> list[str]:
    return [str(leaf) for leaf in leaves(values) if leaf is not None and not isinstance(leaf, bool)]


def _require_known(wrapper: Wrapper, name: str) -> None:
    if name in wrapper.fixed or name == wrapper.nodes.into:
        raise InvalidError("fixed-parameter", f"parameter '{name}' is fixed by the wrapper")
    if name not in wrapper.params:
        message = f"unknown parameter {quoted(name)}; {suggest(name, wrapper.params)}"
        raise InvalidError("unknown-parameter", message)
