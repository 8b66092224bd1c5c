"""Which queued exclusive runs have to wait for a node."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from planrunner.model import Lock, Wait


class Holder(NamedTuple):
    lock: Lock
    """One of the run's locks, which stands for them all."""
    nodes: frozenset[str]
    lasting: bool
    """Whether it will hold them until a thaw, or until a stray job ends."""


class Contender(NamedTuple):
    id: str
    nodes: frozenset[str]
    keeps: bool
    """Whether it may keep later runs off its nodes."""


class Contention(NamedTuple):
    waits: Mapping[str, Wait]
    kept: Mapping[str, str]
    """The queued run that each node goes to next."""


# Every look at the queue asks, and the answer changes only when an exclusive run comes or goes.
@lru_cache(maxsize=2)
def contend(holders: tuple[Holder, ...], contenders: tuple[Contender, ...]) -> Contention:
    """A run takes all of its locks at once or none, so runs cannot deadlock.

    While it waits it keeps later runs off its nodes, so that small runs cannot starve a large one;
    but not if it waits for a lock that may last. `contenders` are in the order of their claims.
    """
    locked: dict[str, Holder] = {}
    for holder in holders:
        locked |= dict.fromkeys(holder.nodes, holder)
    lasting = frozenset().union(*(holder.nodes for holder in holders if holder.lasting))
    waits: dict[str, Wait] = {}
    kept: dict[str, str] = {}
    for run in contenders:
        stuck = run.nodes & lasting
        if taken := stuck or locked.keys() & run.nodes:
            lock = locked[min(taken)].lock.model_copy(update={"node": min(taken)})
            waits[run.id] = Wait(kind="node_lock", detail=lock.describe(), holder=lock.run)
        elif promised := kept.keys() & run.nodes:
            waits[run.id] = promised_to(min(promised), kept[min(promised)])
        if run.keeps and not stuck:
            kept |= dict.fromkeys(run.nodes.difference(kept), run.id)
    return Contention(waits, kept)


def promised_to(node: str, run_id: str) -> Wait:
    detail = f"{node} goes first to run {run_id}, which is ahead in the queue"
    return Wait(kind="node_lock", detail=detail, holder=run_id)
