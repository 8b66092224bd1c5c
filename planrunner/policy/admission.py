"""Which queued runs may start, in which order, and what the others wait for."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from planrunner.model import Freeze, Priority, Wait
from planrunner.policy.contention import Contender, Contention, Holder, contend


class Lane(NamedTuple):
    """Queued runs that only their order and their nodes tell apart."""

    priority: int
    requester: str
    wrapper: str
    environment: str
    exclusive: bool
    max_concurrent: int | None

    @property
    def urgent(self) -> bool:
        return self.priority >= Priority.URGENT.rank


class Waiting(NamedTuple):
    position: int
    id: str
    lane: Lane
    nodes: frozenset[str] = frozenset()


class Room(NamedTuple):
    """A worker's free slots."""

    total: int
    ordinary: int
    """Those that are not kept for urgent wrappers."""

    @classmethod
    def of(cls, capacity: int, reserved: int, running: int, urgent: int) -> "Room":
        free = capacity - running
        return cls(free, min(free, capacity - reserved - (running - urgent)))

    def fits(self, lane: Lane) -> bool:
        return self.total > 0 and (lane.urgent or self.ordinary > 0)


@dataclass(frozen=True)
class Board:
    """The queue, and all that bears on it, at one moment."""

    lanes: Mapping[Lane, int]
    by_wrapper: Counter[str]
    by_requester: Counter[str]
    """These two count running runs."""
    last_turn: Mapping[str, float]
    freezes: Sequence[Freeze]
    max_per_requester: int | None
    unverified: Collection[str]
    """Requesters whose rights cannot be checked now."""
    read_exclusive: Callable[[], Iterable[Waiting]]
    read_holders: Callable[[], Iterable[Holder]]
    """These two are called only if a question concerns an exclusive run."""

    def admit(self, candidates: Iterable[Waiting], room: Room) -> list[str]:
        """Choose the runs to start: by priority, then by turns between requesters, then oldest."""
        lines: dict[Lane, deque[Waiting]] = defaultdict(deque)
        for run in sorted(candidates):
            if not (run.lane.exclusive and run.id in self.contention.waits):
                lines[run.lane].append(run)
        chosen: list[Waiting] = []
        while True:
            wrappers = self.by_wrapper + Counter(run.lane.wrapper for run in chosen)
            requesters = self.by_requester + Counter(run.lane.requester for run in chosen)
            heads = [
                (self._turn(lane, requesters[lane.requester]), line[0])
                for lane, line in lines.items()
                if line
                and room.fits(lane)
                and not (self._halt(lane) or self._limit(lane, wrappers, requesters))
            ]
            if not heads:
                return [run.id for run in chosen]
            lane = min(heads)[1].lane
            chosen.append(lines[lane].popleft())
            room = Room(room.total - 1, room.ordinary - (not lane.urgent))

    def obstacle(self, lane: Lane, run_id: str | None = None) -> Wait | None:
        """Say what keeps a lane, or one run in it, from starting even if a worker has room."""
        for_all = self._halt(lane) or self._limit(lane, self.by_wrapper, self.by_requester)
        if for_all or run_id is None or not lane.exclusive:
            return for_all
        return self.contention.waits.get(run_id)

    def place(self, lane: Lane, own_ahead: int) -> int:
        """Count from 1 in the order of turns. `own_ahead` are its requester's, at its priority."""
        mine = self._turn(lane, self.by_requester[lane.requester] + own_ahead)
        rivals: Counter[str] = Counter()
        ahead = own_ahead
        for other, size in self.lanes.items():
            if other.priority > lane.priority:
                ahead += size
            elif other.priority == lane.priority and other.requester != lane.requester:
                rivals[other.requester] += size
        for name, size in rivals.items():
            wins_a_tie = (self.last_turn.get(name, 0), name) < mine[2:]
            ahead += min(size, max(0, mine[1] - self.by_requester[name] + wins_a_tie))
        return ahead + 1

    def _turn(self, lane: Lane, running: int) -> tuple[int, int, float, str]:
        return -lane.priority, running, self.last_turn.get(lane.requester, 0), lane.requester

    def _halt(self, lane: Lane) -> Wait | None:
        if lane.requester in self.unverified:
            detail = "PE's RBAC cannot be asked whether its people still have their rights"
            return Wait(kind="rbac", detail=detail)
        return frozen(self.freezes, lane.wrapper, lane.environment)

    def _limit(self, lane: Lane, wrappers: Counter[str], requesters: Counter[str]) -> Wait | None:
        if (most := lane.max_concurrent) and wrappers[lane.wrapper] >= most:
            detail = f"{lane.wrapper} is at its max_concurrent of {most}"
            return Wait(kind="wrapper_limit", detail=detail)
        if (most := self.max_per_requester) and requesters[lane.requester] >= most:
            detail = f"{lane.requester} is at the limit of {most} running for one requester"
            return None if lane.urgent else Wait(kind="requester_limit", detail=detail)
        return None

    @cached_property
    def exclusive(self) -> Sequence[Waiting]:
        return sorted(self.read_exclusive(), key=lambda run: (-run.lane.priority, run.position))

    @cached_property
    def contention(self) -> Contention:
        """A frozen run keeps no nodes. Of a lane that a limit holds back, only the first does."""
        if not self.exclusive:
            return Contention({}, {})
        lanes = {run.lane: run for run in reversed(self.exclusive)}
        cold = {lane for lane in lanes if self._halt(lane)}
        limited = {lane for lane in lanes if self._limit(lane, self.by_wrapper, self.by_requester)}
        contenders = [
            Contender(
                run.id,
                run.nodes,
                keeps=run.lane not in cold and (run.lane not in limited or run is lanes[run.lane]),
            )
            for run in self.exclusive
        ]
        return contend(tuple(self.read_holders()), tuple(contenders))


def frozen(freezes: Iterable[Freeze], wrapper: str, environment: str) -> Wait | None:
    for freeze in freezes:
        if freeze.wrapper in (None, wrapper) and freeze.environment in (None, environment):
            return Wait(kind="freeze", detail=freeze.describe())
    return None


def reserved_slots(configured: int | None, max_running: int, any_urgent: bool) -> int:
    """Keep slots free only if some wrapper is urgent, and always leave one for the others."""
    wanted = max(1, max_running // 10) if configured is None else configured
    return min(wanted, max_running - 1) if any_urgent else 0
