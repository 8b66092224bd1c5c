"""A request's way through the rules, in words. It uses the checks that a submit does."""

from collections.abc import Iterator, Mapping
from typing import Any

from planrunner.errors import ForbiddenError, some_of
from planrunner.model import Identity
from planrunner.policy.params import check_params
from planrunner.policy.rules import Policy
from planrunner.policy.scope import require_nodes
from planrunner.policy.type_parser import Aliases


def explain(
    policy: Policy,
    identity: Identity,
    name: str,
    environment: str | None,
    params: Mapping[str, Any] | None,
    aliases: Aliases | None,
    protected: list[str],
) -> Iterator[str]:
    """Yield each rule that is met, and raise RefusedError at the first that is not."""
    caller, grounds = policy.caller(identity), policy.roles.grounds(identity, policy.people)
    for role, why in grounds.items():
        yield f"{caller.user} has the role {role}: {why}"
    if not grounds:
        yield f"roles.yaml gives {caller.user} no role"
    if name in policy.wrappers:
        yield f"{name} has allow: [{', '.join(policy.wrappers[name].allow)}]"
    wrapper = policy.wrapper_for(caller, name)
    if environment and not wrapper.allows_environment(environment):
        message = f"{name} has environments: [{', '.join(wrapper.environments)}]"
        raise ForbiddenError("environment-not-allowed", message)
    if params is None:
        yield "parameters and nodes were not checked, since no key=value was given"
    else:
        checked = check_params(wrapper, params, aliases)
        yield "the parameters fit their types"
        # What the query finds is known only at a submit, so here it stands to find every node.
        queried = checked.nodes if wrapper.nodes.query else []
        terms = wrapper.terms.model_copy(update={"protected": protected, "queried_nodes": queried})
        require_nodes(terms, checked.nodes)
        if wrapper.nodes.query:
            yield "provided that nodes.match or nodes.query covers each node"
        elif checked.nodes:
            yield f"nodes.match [{', '.join(wrapper.nodes.match)}] covers {some_of(checked.nodes)}"
        if checked.leaving_pcp:
            yield f"provided that the transport guard is on: {checked.leaving_pcp} could leave PCP"
    if wrapper.require_reason:
        yield "provided that a reason is given"
    if approval := wrapper.approval:
        yield f"provided that it is approved by {approval.count} more of the role {approval.role}"
