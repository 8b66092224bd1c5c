"""Which queued runs may start, in which order, and what the others wait for."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from planrunner.model import Freeze, Lock, Priority, Wait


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
    nodes: Collection[str] = ()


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
    exclusive: Sequence[Waiting]
    """Every queued run of an exclusive wrapper."""
    by_wrapper: Counter[str]
    by_requester: Counter[str]
    """These two count running runs."""
    last_turn: Mapping[str, float]
    freezes: Sequence[Freeze]
    locks: Mapping[str, Lock]
    max_per_requester: int | None

    def admit(self, candidates: Iterable[Waiting], room: Room) -> list[str]:
        """Choose the runs to start: by priority, then by turns between requesters, then oldest."""
        lines: dict[Lane, deque[Waiting]] = defaultdict(deque)
        for run in sorted(candidates):
            if run.id not in self._node_waits:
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
                and not (self._freeze(lane) or self._limit(lane, wrappers, requesters))
            ]
            if not heads:
                return [run.id for run in chosen]
            lane = min(heads)[1].lane
            chosen.append(lines[lane].popleft())
            room = Room(room.total - 1, room.ordinary - (not lane.urgent))

    def obstacle(self, lane: Lane, run_id: str | None = None) -> Wait | None:
        """Say what keeps a lane, or one run in it, from starting even if a worker has room."""
        for_all = self._freeze(lane) or self._limit(lane, self.by_wrapper, self.by_requester)
        return for_all or self._node_waits.get(run_id or "")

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

    def _freeze(self, lane: Lane) -> Wait | None:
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
    def _node_waits(self) -> dict[str, Wait]:
        """A run takes all of its locks at once or none, so runs cannot deadlock.

        While it waits it keeps later runs off its nodes, so that small runs cannot starve a large
        one. It does not if it waits for something that may last: a thaw, a lock that has outlived
        its run, or earlier runs of its own lane that a limit holds back.
        """
        waits: dict[str, Wait] = {}
        kept: dict[str, str] = {}
        seen: set[Lane] = set()
        for run in sorted(self.exclusive, key=lambda run: (-run.lane.priority, run.position)):
            locks = [self.locks[node] for node in run.nodes if node in self.locks]
            if locks:
                lock = max(locks, key=lambda lock: lock.state.final)
                waits[run.id] = Wait(kind="node_lock", detail=lock.describe(), holder=lock.run)
            elif node := next((node for node in run.nodes if node in kept), None):
                detail = f"{node} goes first to run {kept[node]}, which is ahead in the queue"
                waits[run.id] = Wait(kind="node_lock", detail=detail, holder=kept[node])
            limited = self._limit(run.lane, self.by_wrapper, self.by_requester)
            stuck = any(lock.state.final for lock in locks)
            if not (stuck or self._freeze(run.lane) or (limited and run.lane in seen)):
                seen.add(run.lane)
                kept |= {node: run.id for node in run.nodes if node not in kept}
        return waits


def frozen(freezes: Iterable[Freeze], wrapper: str, environment: str) -> Wait | None:
    for freeze in freezes:
        if freeze.wrapper in (None, wrapper) and freeze.environment in (None, environment):
            return Wait(kind="freeze", detail=freeze.describe())
    return None


def reserved_slots(configured: int | None, max_running: int, any_urgent: bool) -> int:
    """Keep slots free only if some wrapper is urgent, and always leave one for the others."""
    wanted = max(1, max_running // 10) if configured is None else configured
    return min(wanted, max_running - 1) if any_urgent else 0
