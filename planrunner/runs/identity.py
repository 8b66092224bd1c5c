"""Who is calling."""

from planrunner.errors import UnauthenticatedError
from planrunner.policy.roles import Caller
from planrunner.runs.context import Context
from planrunner.store import tokens


async def authenticate(context: Context, token: str) -> Caller:
    user = await context.database.read(tokens.user_of, token)
    if user is None:
        message = (
            "the token is not known; an administrator makes one with `planrunner token create`"
        )
        raise UnauthenticatedError("unknown-token", message)
    return context.policy.roles.caller(user)
