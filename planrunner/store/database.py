"""The SQLite database, and the thread on which its transactions run.

A transaction is one plain function call on that thread. So cancelling a task never cuts one short,
and the write lock is never held while the event loop does something else.
"""

import asyncio
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy
import tenacity
from sqlalchemy import Connection
from sqlalchemy.exc import DatabaseError, OperationalError

from planrunner.errors import PlanrunnerError, UnavailableError
from planrunner.folderlock import locked

Args = ParamSpec("Args")
Result = TypeVar("Result")

FILE_NAME = "planrunner.db"
_LOCK_WAIT = 5.0
_INSIST_FOR = 365 * 24 * 3600


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="database")
        self._engine = sqlalchemy.create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=sqlalchemy.StaticPool,
            hide_parameters=True,
        )

    @classmethod
    @asynccontextmanager
    async def open(cls, state_dir: Path) -> AsyncIterator["Database"]:
        """Create or migrate the database in `state_dir`. Raises OSError or PlanrunnerError."""
        database = cls(state_dir / FILE_NAME)
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(database._thread, database._prepare)
            yield database
        finally:
            await loop.run_in_executor(database._thread, database._engine.dispose)
            database._thread.shutdown()

    async def read(
        self,
        work: Callable[Concatenate[Connection, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        """Run `work` on one consistent view. Raises UnavailableError."""
        return await self._submit("BEGIN", lambda conn: work(conn, *args, **kwargs))

    async def write(
        self,
        work: Callable[Concatenate[Connection, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        """Run `work` as the only writer, and commit unless it raises. Raises UnavailableError."""
        return await self._submit("BEGIN IMMEDIATE", lambda conn: work(conn, *args, **kwargs))

    async def insist(
        self,
        work: Callable[Concatenate[Connection, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        """Write what must not be lost, trying again for as long as the database is unavailable."""
        return await _insisting()(self.write, work, *args, **kwargs)

    async def insist_on_reading(self, work: Callable[[Connection], Result]) -> Result:
        return await _insisting()(self.read, work)

    def require_space(self, least_mb: int) -> None:
        """Raise UnavailableError if the disk is so full that a new run could not see its end."""
        if shutil.disk_usage(self._path.parent).free < least_mb * 2**20:
            raise UnavailableError("disk-full", f"state_dir has less than {least_mb} MiB free")

    async def _submit(self, begin: str, work: Callable[[Connection], Result]) -> Result:
        deadline = time.monotonic() + _LOCK_WAIT
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._transact, begin, work, deadline)

    def _transact(
        self, begin: str, work: Callable[[Connection], Result], deadline: float
    ) -> Result:
        # Time spent behind other transactions counts, or each would wait out a lock in turn.
        patience = max(0.05, deadline - time.monotonic())
        try:
            with self._engine.begin() as conn:
                conn.exec_driver_sql(f"PRAGMA busy_timeout = {patience * 1000:.0f}")
                conn.exec_driver_sql(begin)
                return work(conn)
        except OperationalError as error:
            message = f"cannot use the database: {error.orig}"
            raise UnavailableError("database-unavailable", message) from error

    def _connect(self) -> sqlite3.Connection:
        conn = sqlite3.connect(self._path, timeout=_LOCK_WAIT, isolation_level=None)
        try:
            conn.execute(f"PRAGMA journal_mode = {journal_mode(sqlite3.sqlite_version_info)}")
            conn.execute("PRAGMA synchronous = FULL")
            conn.execute("PRAGMA foreign_keys = ON")
            conn.execute("PRAGMA secure_delete = ON")
        except sqlite3.Error:
            conn.close()
            raise
        return conn

    def _prepare(self) -> None:
        folder = self._path.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Processes that start together must not set the journal mode at once, which fails.
        with locked(folder):
            if not self._path.exists():
                if os.geteuid() == 0 and folder.stat().st_uid != 0:
                    raise PlanrunnerError(
                        f"{folder} belongs to another user, who could not open a database that"
                        " root created; run this command as that user"
                    )
                self._path.touch(mode=0o600)
            try:
                self._transact("BEGIN IMMEDIATE", _migrate, time.monotonic() + _LOCK_WAIT)
            except DatabaseError as error:
                message = f"cannot open {self._path}: {error.orig}; restore it from a backup"
                raise PlanrunnerError(message) from error


def _insisting() -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(UnavailableError),
        wait=tenacity.wait_exponential(multiplier=0.2, max=5),
        stop=tenacity.stop_after_delay(_INSIST_FOR),
        reraise=True,
    )


def journal_mode(version: tuple[int, int, int]) -> str:
    """Choose WAL only on a SQLite whose checkpoints cannot corrupt a database with many writers."""
    fixed = (
        version >= (3, 51, 3)
        or (3, 50, 7) <= version < (3, 51, 0)
        or (3, 44, 6) <= version < (3, 45, 0)
    )
    return "WAL" if fixed else "TRUNCATE"


def _migrate(conn: Connection) -> None:
    from alembic import command, config, util

    settings = config.Config(attributes={"connection": conn})
    settings.set_main_option("script_location", "planrunner.store:migrations")
    try:
        command.upgrade(settings, "head")
    except util.CommandError as error:
        message = f"a newer planrunner wrote the database ({error}); upgrade this one"
        raise PlanrunnerError(message) from error
