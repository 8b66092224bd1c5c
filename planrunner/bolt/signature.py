"""A plan's parameters, as `bolt plan show` reports them."""

import asyncio
from typing import Any

from planrunner.bolt.launcher import Launcher
from planrunner.bolt.process import running
from planrunner.bolt.project import Project
from planrunner.bolt.result import NoResultError, read_value
from planrunner.errors import PlanrunnerError

_PATIENCE = 120.0


class BadPlanError(PlanrunnerError):
    """Bolt says that the plan is missing, or does not parse."""


async def show_plan(launcher: Launcher, project: Project, plan: str) -> dict[str, Any]:
    """Raises BadPlanError, or another PlanrunnerError if Bolt itself failed."""
    async with project.written(), running(launcher, project.plan_show(plan)) as bolt:
        try:
            async with asyncio.timeout(_PATIENCE):
                ended = await bolt.wait()
        except TimeoutError:
            raise NoResultError(f"Bolt did not show {plan} in {_PATIENCE:.0f} s") from None
    shown = read_value(ended)
    if isinstance(shown, dict) and ended.code != 0 and "msg" in shown:
        raise BadPlanError(f"Bolt cannot load the plan {plan}: {shown['msg']}")
    if not (isinstance(shown, dict) and isinstance(shown.get("parameters"), dict)):
        raise NoResultError(f"Bolt exited with {ended.code}, and did not show {plan}")
    return shown
