"""Reading the queue as `policy.admission` needs it, without loading every queued run."""

import time
from collections import Counter, defaultdict

from sqlalchemy import ColumnElement, Connection, func, select

from planrunner.model import State
from planrunner.policy.admission import Board, Lane, Room, Waiting
from planrunner.store import freezes, locks
from planrunner.store.schema import run_nodes, runs, turns

_LANE = [runs.c[name] for name in Lane._fields]
_QUEUED = runs.c.state == State.QUEUED


def survey(conn: Connection, max_per_requester: int | None) -> Board:
    sizes = conn.execute(select(*_LANE, func.count()).where(_QUEUED).group_by(*_LANE))
    lanes = {Lane(*row[:-1]): row[-1] for row in sizes}
    running = conn.execute(
        select(runs.c.wrapper, runs.c.requester).where(runs.c.state == State.RUNNING)
    ).all()
    any_exclusive = any(lane.exclusive for lane in lanes)
    return Board(
        lanes=lanes,
        exclusive=_exclusive(conn) if any_exclusive else [],
        by_wrapper=Counter(row.wrapper for row in running),
        by_requester=Counter(row.requester for row in running),
        last_turn={row.requester: row.taken_at for row in conn.execute(select(turns))},
        freezes=freezes.current(conn),
        locks={lock.node: lock for lock in locks.held(conn)} if any_exclusive else {},
        max_per_requester=max_per_requester,
    )


def admissible(conn: Connection, room: Room, max_per_requester: int | None) -> list[str]:
    """Name the runs that a worker with this room would start now."""
    board = survey(conn, max_per_requester)
    candidates = list(board.exclusive)
    for lane in board.lanes:
        if not lane.exclusive and room.fits(lane) and not board.obstacle(lane):
            same = [column == value for column, value in zip(_LANE, lane, strict=True)]
            query = select(runs.c.position, runs.c.id).where(_QUEUED, _in_time(), *same)
            rows = conn.execute(query.order_by(runs.c.position).limit(room.total))
            candidates += [Waiting(row.position, row.id, lane) for row in rows]
    return board.admit(candidates, room)


def locate(conn: Connection, run_id: str) -> tuple[Lane, int]:
    """Return a queued run's lane, and how many of its requester's runs go before it."""
    position, *fields = conn.execute(
        select(runs.c.position, *_LANE).where(runs.c.id == run_id)
    ).one()
    lane = Lane(*fields)
    ahead = select(func.count()).where(
        _QUEUED,
        runs.c.priority == lane.priority,
        runs.c.requester == lane.requester,
        runs.c.position < position,
    )
    return lane, conn.execute(ahead).scalar_one()


def _in_time() -> ColumnElement[bool]:
    return runs.c.expires_at > time.time()


def _exclusive(conn: Connection) -> list[Waiting]:
    wanted = [_QUEUED, runs.c.exclusive, _in_time()]
    nodes = defaultdict(list)
    for run_id, node in conn.execute(
        select(runs.c.id, run_nodes.c.node).join(run_nodes).where(*wanted)
    ):
        nodes[run_id].append(node)
    rows = conn.execute(select(runs.c.position, runs.c.id, *_LANE).where(*wanted))
    return [Waiting(row.position, row.id, Lane(*row[2:]), nodes[row.id]) for row in rows]
