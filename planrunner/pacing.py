"""A rate limit that serves its waiters in order."""

import asyncio

from asyncio_throttle.throttler import Throttler


class Pacer:
    """The throttler is unfair and each of its waiters polls, so only a line's head waits on it."""

    def __init__(self, per_second: int) -> None:
        self._throttler = Throttler(per_second)
        self._lines = {False: asyncio.Lock(), True: asyncio.Lock()}

    async def turn(self, *, express: bool = False) -> None:
        """Wait for a turn. The express line does not wait behind the other."""
        async with self._lines[express]:
            await self._throttler.acquire()  # type: ignore[no-untyped-call]
