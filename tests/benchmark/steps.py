"""What a plan's steps cost: instant ones, the wait after longer ones, and an `apply`."""

import asyncio
import math
import time
from contextlib import asynccontextmanager
from itertools import pairwise
from statistics import mean, median

from tests.benchmark.sizes import SIZES

_SHORT_TASK, _SHORT_TASKS = 0.3, 5
_APPLY = """
  $nodes = get_targets($targets)
  run_task('solarch::nap', $nodes[0])
  apply($nodes[1, -2]) { notify { "Hello from ${trusted['certname']}": } }
  run_task('solarch::nap', $nodes[-1])
  return 'done'"""


async def instant_steps(contender):
    """Return, for each of some plans, the seconds from one instant task to the next.

    For planrunner it is the mean, so that a stall counts. For plain Bolt it is the median, since
    Bolt sleeps for a second whenever its first poll overtakes the simulator.
    """
    average = median if contender.side == "baseline" else mean
    times, tasks = [], contender.lab.tasks
    for number in range(SIZES.repeats):
        nodes = _names(f"quick-steps{number}", SIZES.steps + 1)
        await contender.succeeds(await contender.request(*nodes))
        times.append(average(tasks.arrived[b] - tasks.arrived[a] for a, b in pairwise(nodes)))
    return times


def add_apply_plan(lab):
    lab.puppet_plan("apply", _APPLY, tasks=["solarch::nap", "apply_helpers::apply_catalog"])


async def applies(contender, repeats):
    """Return each `apply`'s seconds, from the end of the task before it to the task after it."""
    lab, times = contender.lab, []
    for number in range(repeats):
        nodes = _names(f"quick-apply{number}", SIZES.apply_nodes + 2)
        lab.pe.calls.clear()
        await contender.succeeds(await contender.request(*nodes, plan="lab::apply"))
        _, *jobs, _ = lab.sent("plan_task")
        titles = [job["params"]["catalog"]["resources"][-1]["title"] for job in jobs]
        assert sorted(titles) == [f"Hello from {node}" for node in nodes[1:-1]]
        times.append(lab.tasks.lag(nodes[0], nodes[-1]))
    return times


async def ends_among_others(contender):
    """Return the seconds from the ends of short and middle tasks to their next steps."""
    plans = [_Plan(contender, number, held=False) for number in range(SIZES.repeats)]
    for plan in plans:
        await plan.start()
    return await _lags(plans)


@asynccontextmanager
async def ends_alone(sides):
    """The same for plans that each have a PE to themselves, and then a long task.

    `sides` has each side's contenders. The long tasks last at least as long as the block, and the
    dictionary that it gets is filled in after it.
    """
    plans = {
        side: [_Plan(contender, number, held=True) for number, contender in enumerate(contenders)]
        for side, contenders in sides.items()
    }
    every = [plan for own in plans.values() for plan in own]
    for plan in every:
        await plan.start()
    await asyncio.gather(*(plan.long_task_begun() for plan in every))
    yield (found := {})
    await asyncio.gather(*(plan.end_long_task() for plan in every))
    for side, own in plans.items():
        found[side] = await _lags(own)


class _Plan:
    """Some short tasks, a middle one, perhaps a long one that is held, and an instant one.

    Bolt polls once a second, so the plans' longer tasks end at even shares of a second.
    """

    def __init__(self, contender, number, *, held):
        self.contender, self.tasks = contender, contender.lab.tasks
        self.kinds = ["short"] * _SHORT_TASKS + ["middle"] + (["long"] if held else [])
        self.nodes = _names(f"ends{number}", len(self.kinds) + 1)
        self._share = (number + 0.5) / SIZES.repeats
        lengths = [_SHORT_TASK] * _SHORT_TASKS + [SIZES.middle_task + self._share]
        self.tasks.lengths |= dict(zip(self.nodes, lengths, strict=False)) | {self.nodes[-1]: 0}

    async def start(self):
        """Return once it has a task, so that no two Bolts load at once."""
        self.ticket = await self.contender.request(*self.nodes)
        await self.tasks.last_arrival(self.nodes[:1])

    async def long_task_begun(self):
        return await self.tasks.last_arrival(self.nodes[-2:-1])

    async def end_long_task(self):
        age = time.monotonic() - await self.long_task_begun()
        await asyncio.sleep(max(SIZES.long_task, math.ceil(age)) + self._share - age)
        self.tasks.may_end.set()


async def _lags(plans):
    found = {}
    for plan in plans:
        await plan.contender.succeeds(plan.ticket)
        for kind, pair in zip(plan.kinds, pairwise(plan.nodes), strict=True):
            found.setdefault(kind, []).append(plan.tasks.lag(*pair))
    return found


def _names(prefix, count):
    return [f"{prefix}-{number:04}" for number in range(count)]
