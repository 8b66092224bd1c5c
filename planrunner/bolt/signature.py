"""A plan's parameters, as `bolt plan show` reports them."""

from typing import Any

from planrunner.bolt.launcher import Launcher
from planrunner.bolt.process import running
from planrunner.bolt.project import Project
from planrunner.bolt.result import read_value
from planrunner.errors import PlanrunnerError


async def show_plan(launcher: Launcher, project: Project, plan: str) -> dict[str, Any]:
    """Raises PlanrunnerError with Bolt's message if the plan is missing or does not parse."""
    async with project.written(), running(launcher, project.plan_show(plan)) as bolt:
        ended = await bolt.wait()
    shown = dict(read_value(ended))
    if ended.code != 0:
        raise PlanrunnerError(f"cannot show the plan {plan}: {shown.get('msg')}")
    return shown
