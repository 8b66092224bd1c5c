"""Who is calling: the holder of a service token, or of one of PE's own."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from planrunner.errors import UnauthenticatedError, UnavailableError
from planrunner.model import Identity
from planrunner.pe.https import PeError
from planrunner.pe.rbac import Rbac
from planrunner.policy.roles import Caller, user_name
from planrunner.runs.context import Context
from planrunner.store import audit, tokens
from planrunner.wire import LoginRequest

Answer = TypeVar("Answer")

_MOST_REMEMBERED = 10_000


async def authenticate(context: Context, token: str, address: str) -> Caller:
    """Behind a proxy all share one address, so failures hold up no token that is known as good."""
    policy, rates = context.policy, context.rates
    if token.startswith(tokens.PREFIX) or not policy.roles.use_pe:
        found = await context.database.read(tokens.find, token)
        if found and not found.fault:
            return policy.caller(found.identity)
        rates.logins.take(address)
        why = f"the token is {found.fault if found else 'not known'}"
        await _audit_failure(context, found.user if found else None, address, why)
        mend = "an administrator makes one with `planrunner token create`"
        raise UnauthenticatedError("unknown-token", f"{why}; {mend}")
    return context.policy.caller(await _pe_identity(context, token, address))


async def _pe_identity(context: Context, token: str, address: str) -> Identity:
    """Only the first use of a token counts as an attempt, and only until it proves good."""
    known, digest = (
        context.rates.tried_tokens,
        hashlib.sha256(token.encode(errors="replace")).digest(),
    )
    first = known.pop(digest, True)
    known[digest] = False
    if len(known) > _MOST_REMEMBERED:
        del known[next(iter(known))]
    try:
        identity = await _ask_pe(context, [address] * first, lambda rbac: rbac.identify(token))
    except BaseException:
        if first:
            known.pop(digest, None)
        raise
    if identity is None:
        why = "PE does not accept the token"
        if known.pop(digest, None) is not None:
            await _audit_failure(context, None, address, why)
        raise UnauthenticatedError("unknown-token", f"{why}; `planrunner login` gets a new one")
    return identity


async def log_in(context: Context, request: LoginRequest, address: str) -> str:
    """Exchange a PE user's password for a PE token. The password is neither kept nor logged."""
    if not context.policy.roles.use_pe:
        raise UnauthenticatedError("no-pe-login", "no role has pe_roles, so PE users cannot log in")
    name, password = user_name(request.login), request.password.get_secret_value()
    token = await _ask_pe(
        context,
        [address, f"user {name}"],
        lambda rbac: rbac.log_in(request.login.strip(), password, request.lifetime),
    )
    if token is None:
        why = "PE refused the login: the name or password is wrong, or the lifetime not allowed"
        await _audit_failure(context, name, address, why)
        raise UnauthenticatedError("login-refused", why)
    return token


async def _ask_pe(
    context: Context, keys: list[str], ask: Callable[[Rbac], Awaitable[Answer | None]]
) -> Answer | None:
    """Count the attempt first, so that a burst of guesses cannot reach PE before any has failed."""
    taken, refused = [], False
    try:
        for key in keys:
            context.rates.logins.take(key)
            taken.append(key)
        if context.rbac is None:
            raise PeError("the API cannot read the service's PE token")
        answer = await ask(context.rbac)
        refused = answer is None
        return answer
    except PeError as error:
        message = f"cannot ask PE's RBAC, so only service tokens work now: {error}"
        raise UnavailableError("rbac-unavailable", message) from error
    finally:
        for key in () if refused else taken:
            context.rates.logins.give_back(key)


async def _audit_failure(context: Context, user: str | None, address: str, why: str) -> None:
    with suppress(UnavailableError):
        details = {"address": address, "detail": why}
        await context.database.write(audit.append, "login_failed", user, details)
