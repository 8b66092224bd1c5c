"""Statements that several tables need, written once for any SQL dialect."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Table


def put(
    conn: Connection,
    table: Table,
    key: Mapping[str, Any],
    values: Mapping[str, Any],
    initial: Mapping[str, Any] | None = None,
) -> None:
    """Update the row with `key`, or insert it, with `initial` on top. Writers go one at a time."""
    update = table.update().where(*(table.c[name] == value for name, value in key.items()))
    if conn.execute(update.values(**values)).rowcount == 0:
        conn.execute(table.insert().values({**key, **values, **(initial or {})}))
