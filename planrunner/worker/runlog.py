"""One run's log on its way to the database: filtered, masked and bounded."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from planrunner.bolt.log import LogReader
from planrunner.policy.masking import Masker
from planrunner.printable import printable
from planrunner.store import events
from planrunner.store.database import Database

MAX_LOG = 10 * 1024 * 1024
_PAUSE = 0.2
_READS_PER_FLUSH = 64  # a plan that never stops talking must not hold back its own jobs


class RunLog:
    def __init__(self, database: Database, run_id: str, masker: Masker) -> None:
        self._database = database
        self._run_id = run_id
        self._masker = masker
        self._reader = LogReader()
        self._read: Callable[[], bytes] = bytes
        self._lock = asyncio.Lock()
        self._size = 0
        self._dropped = 0

    @asynccontextmanager
    async def following(self, read: Callable[[], bytes]) -> AsyncIterator[None]:
        """Store what Bolt logs while the block lasts, and all the rest when it ends."""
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
            await self.note(f"{self._dropped:,} more characters were cut: the log is full")

    async def note(self, text: str) -> None:
        """Add a line of our own, after whatever Bolt has logged so far."""
        await self.flush()
        await self._store(events.note(self._masker.text(printable(text))))

    async def flush(self) -> bool:
        """Store what Bolt has logged, and tell whether more is waiting."""
        async with self._lock:
            for _ in range(_READS_PER_FLUSH):
                if not (data := self._read()):
                    return False
                if text := "".join(self._kept(*line) for line in self._reader.feed(data)):
                    # Shielded, because what has been read cannot be read again.
                    await asyncio.shield(self._store(text))
                await asyncio.sleep(0)
            return True

    async def _follow(self, ended: asyncio.Event) -> None:
        while True:
            last_round = ended.is_set()
            if await self.flush():
                continue
            if last_round:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _PAUSE)

    def _kept(self, line: str, cut: int) -> str:
        if cut:
            line = f"{self._masker.cut_text(line)} [{cut:,} more bytes were cut]\n"
        else:
            line = self._masker.text(line) + "\n"
        self._size += len(line)
        if self._size <= MAX_LOG:
            return line
        self._dropped += len(line)
        return ""

    async def _store(self, text: str) -> None:
        await self._database.insist(events.append_log, self._run_id, text)
