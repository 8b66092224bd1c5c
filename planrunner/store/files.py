"""The files that plans wrote. Each is stored in parts, so that no row is large."""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, func, select

from planrunner.db.rows import find, insert
from planrunner.db.schema import run_files, runs
from planrunner.model import RunFile

_PART = 256 * 1024
_IT_OR_ITS_PARTS = (runs.c.id == bindparam("id")) | (runs.c.parent == bindparam("id"))
_COUNT = (
    select(func.count())
    .select_from(run_files.join(runs))
    .where(_IT_OR_ITS_PARTS, run_files.c.part == 0)
)


def replace(conn: Connection, run_id: str, contents: Mapping[str, bytes]) -> None:
    """Make these the only files of a run."""
    erase(conn, run_id)
    for name, content in contents.items():
        for part, start in enumerate(range(0, len(content) or 1, _PART)):
            key = {"run_id": run_id, "name": name, "part": part}
            insert(conn, run_files, key | {"content": content[start : start + _PART]})


def of_run(conn: Connection, run_id: str) -> list[RunFile]:
    """List the files of a run, or of a rollout's runs in their order."""
    size = func.sum(func.length(run_files.c.content))
    query = (
        select(runs.c.id, run_files.c.name, size)
        .join_from(run_files, runs)
        .where(_IT_OR_ITS_PARTS)
        .group_by(runs.c.position, runs.c.id, run_files.c.name)
        .order_by(runs.c.position, run_files.c.name)
    )
    found = conn.execute(query, {"id": run_id})
    return [RunFile(run=run, name=name, size=size) for run, name, size in found]


def count(conn: Connection, run_id: str) -> int:
    """Count the files of a run, or of a rollout's runs."""
    return conn.scalar(_COUNT, {"id": run_id}) or 0


def content(conn: Connection, run_id: str, name: str) -> bytes:
    return b"".join(find(conn, run_files, "content", run_id=run_id, name=name).scalars())


def erase(conn: Connection, run_id: str) -> None:
    conn.execute(run_files.delete().where(run_files.c.run_id == run_id))
