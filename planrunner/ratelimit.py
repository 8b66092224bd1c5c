"""A limit on how often each of many keys may do something. It counts within one process."""

import math
import time

from planrunner.errors import BusyError

_MOST_KEYS = 10_000


class RateLimit:
    """Each key may use a minute's allowance at once, and earns it back over a minute."""

    def __init__(self, per_minute: int, what: str) -> None:
        self._cost = 60 / per_minute
        self._message = f"more than {per_minute} {what} in a minute; wait, and try again"
        self._paid_until: dict[str, float] = {}

    def take(self, key: str) -> None:
        """Count one, or raise BusyError."""
        now = time.monotonic()
        until = max(self._paid_until.get(key, now), now) + self._cost
        if until > now + 60.001:
            raise BusyError("rate-limited", self._message, math.ceil(until - now - 60))
        self._paid_until.pop(key, None)
        self._paid_until[key] = until
        if len(self._paid_until) > _MOST_KEYS:
            del self._paid_until[next(iter(self._paid_until))]

    def give_back(self, key: str) -> None:
        """Take back the count of an attempt that turned out not to be a failure."""
        if key in self._paid_until:
            self._paid_until[key] -= self._cost
