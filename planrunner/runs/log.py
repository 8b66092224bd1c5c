"""One run's log on its way to the database: filtered, masked and bounded."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import takewhile

from sqlalchemy import Connection

from planrunner.bolt.output import LogReader
from planrunner.db.database import NO_ROOM, Database
from planrunner.model import Claim
from planrunner.policy.masking import Masker
from planrunner.runtime.loops import nap
from planrunner.store import events, runs
from planrunner.text import notes

MAX_LOG = 10 * 1024 * 1024
_DURATION = re.compile(r" in [0-9.]+ sec$")
_OURS = notes.note("").rstrip("\n")
_CHUNK = 256 * 1024
_LEAST_INTERVAL = 0.05
_MOST_INTERVAL = 1.0  # most plans are silent for most of their time
_READS_AT_ONCE = 4  # a plan that never stops talking must not hold back its own jobs, or others


class RunLog:
    """Follows Bolt's log, and stores it masked and capped.

    Reading never waits for the database, so the log cannot pile up during an outage.
    """

    def __init__(
        self,
        database: Database,
        claim: Claim,
        masker: Masker,
        on_heard: Callable[[], None],
        before_write: Callable[[], Awaitable[None]],
        earlier: str = "",
    ) -> None:
        """`earlier` is what the run's earlier Bolts logged, which a replay will say again.

        `before_write` stores whatever followers should see ahead of the next lines.
        """
        self.heard = False
        """Whether the plan has begun."""
        self._on_heard = on_heard
        self._before_write = before_write
        self._database = database
        self._last_news = time.monotonic()
        self._claim = claim
        self._stored = Counter(map(self._comparable, _repeatable(earlier)))
        self._masker = masker
        self._reader = LogReader()
        self._read: Callable[[], bytes] = bytes
        self._pending: list[str] = []
        self._writer: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()
        self._size = len(earlier.encode())
        self._dropped = 0
        self._ran_out_of_room = False

    @asynccontextmanager
    async def following(self, read: Callable[[], bytes]) -> AsyncIterator[None]:
        """Take what Bolt logs while the block lasts, and all the rest when it ends."""
        self._read = read
        ended = asyncio.Event()
        follower = asyncio.create_task(self._follow(ended))
        try:
            yield
        finally:
            ended.set()
            await follower
            self._read = bytes
            if self._dropped:
                self.note(f"the log is full: {self._dropped:,} more bytes from Bolt were cut")

    def note(self, text: str) -> None:
        """Add a line of our own, after what Bolt has logged so far."""
        self._take()
        line = notes.note(self._masker.text(text))
        if not self._is_stored(line):
            self._add(line)

    async def read_all(self) -> None:
        """Read to the end of Bolt's log. A note by itself waits only for a bounded part of it."""
        while self._take():  # noqa: ASYNC110 - other runs' turn
            await asyncio.sleep(0)

    async def flush(self) -> None:
        """Return once what has been logged so far is stored."""
        self._take()
        if self._writer:
            await asyncio.shield(self._writer)

    @asynccontextmanager
    async def sharing_a_commit(self) -> AsyncIterator[Callable[[Connection], None]]:
        """Give the block what has been logged so far, as a function for a transaction of its own.

        If the block raises, those lines are stored as usual.
        """
        self._take()
        if len(self._pending) > 1:  # too much for one transaction
            await self.flush()
        async with self._writing:
            texts, self._pending = self._pending, []
            try:
                yield partial(self._append, texts=texts)
            except BaseException:
                self._pending[:0] = texts
                self._write_soon()
                raise

    async def _follow(self, ended: asyncio.Event) -> None:
        while True:
            last_round = ended.is_set()
            await self.read_all()
            if last_round:
                return
            quiet_for = time.monotonic() - self._last_news
            await nap(min(max(_LEAST_INTERVAL, quiet_for / 3), _MOST_INTERVAL), ended)

    def _take(self) -> bool:
        """Read some of Bolt's log, and tell whether more is waiting."""
        for _ in range(_READS_AT_ONCE):
            if not (data := self._read()):
                return False
            if self._size > MAX_LOG:
                self._dropped += len(data)
            elif lines := [self._kept(*line) for line in self._reader.feed(data)]:
                if not self.heard:
                    self.heard = True
                    self._on_heard()
                self._last_news = time.monotonic()
                if text := "".join(lines):
                    self._add(text)
        return True

    def _kept(self, line: str, cut: int) -> str:
        if cut:
            line = f"{self._masker.cut_text(line)} [{cut:,} more bytes were cut]\n"
        else:
            line = self._masker.text(line) + "\n"
        # A carriage return has made several lines of it, and each is stored as one.
        pieces = (f"{piece}\n" for piece in notes.labelled(line).split("\n")[:-1])
        line = "".join(piece for piece in pieces if not self._is_stored(piece))
        size = len(line.encode())
        self._size += size
        if self._size <= MAX_LOG:
            return line
        self._dropped += size
        return ""

    def _is_stored(self, line: str) -> bool:
        """Tell whether an earlier Bolt logged this line, once for each time that it did."""
        if not self._stored or not self._stored[line := self._comparable(line)]:
            return False
        self._stored[line] -= 1
        return True

    def _comparable(self, line: str) -> str:
        """Leave out what differs from Bolt to Bolt: durations, and paths in the working folder."""
        line = re.sub(rf"/{self._claim.id}(\.\d+)?/\S*", "", line)
        return _DURATION.sub("", line) if line.startswith("Finished: ") else line

    def _add(self, text: str) -> None:
        if self._pending and len(self._pending[-1]) < _CHUNK:
            self._pending[-1] += text
        else:
            self._pending.append(text)
        self._write_soon()

    def _write_soon(self) -> None:
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._pending:
            async with self._writing:
                if self._pending:
                    await self._before_write()
                    await self._store(self._pending.pop(0))

    async def _store(self, text: str) -> None:
        """A log must neither wait for room on the disk, nor take the last of it."""
        lines = text.splitlines(keepends=True)
        ours = [line for line in lines if line.startswith(_OURS)]
        if len(ours) < len(lines) and not self._ran_out_of_room:
            ours.append(notes.note(f"some of Bolt's lines were not kept: {NO_ROOM}"))

        def only_ours(conn: Connection) -> bool:
            self._append(conn, ["".join(ours)] if ours else [])
            return len(ours) > 0 and ours != lines

        def whole(conn: Connection) -> bool:
            self._append(conn, [text])
            return False

        work = only_ours if self._database.nearly_full() else whole
        self._ran_out_of_room |= await self._database.write_what_fits(work, only_ours)

    def _append(self, conn: Connection, texts: list[str]) -> None:
        if texts and runs.standing(conn, self._claim) is not runs.Standing.TAKEN:
            for text in texts:
                events.append_log(conn, self._claim.id, text)


def _repeatable(log: str) -> list[str]:
    """Return Bolt's lines, and those of our notes that are about the steps still under way."""
    lines = [f"{line}\n" for line in log.split("\n")[:-1]]
    last_notes = takewhile(lambda line: line.startswith(_OURS), reversed(lines))
    return [line for line in lines if not line.startswith(_OURS)] + list(last_notes)
