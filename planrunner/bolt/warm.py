"""The warm launcher: it keeps a parent that fits the installed Bolt, or else falls back."""

import asyncio
import os
import time
from collections.abc import Iterable
from dataclasses import replace

import structlog

from planrunner.bolt.ends import Ends
from planrunner.bolt.launcher import Child, Invocation, Launcher
from planrunner.bolt.parent import NoRubyError, NotWarmError, Parent, ParentGoneError, Recipe
from planrunner.errors import PlanrunnerError

log = structlog.get_logger()

_ATTEMPTS = 5
_RETRY_PAUSE = 300.0


class WarmLauncher:
    def __init__(self, recipe: Recipe, fallback: Launcher | None) -> None:
        self._recipe = recipe
        self._fallback = fallback
        self._lock = asyncio.Lock()
        self._parent: Parent | None = None
        self._files = [recipe.argv[0]]
        self._versions: list[tuple[int, int] | None] = []
        self._refusal: NotWarmError | None = None
        self._retry_at = 0.0

    async def spawn(self, invocation: Invocation, ends: Ends) -> Child:
        for _ in range(_ATTEMPTS):
            parent = None
            try:
                parent = await self._current()
                return await parent.fork(invocation, ends)
            except ParentGoneError:  # nothing was started, so this is no second launch
                if parent:
                    await parent.close()
            except NotWarmError as error:
                return await self._fall_back(invocation, ends, error)
        raise PlanrunnerError(f"cannot start Bolt: {_ATTEMPTS} warm parents died in a row")

    async def prepare(self) -> None:
        try:
            await self._current()
        except NotWarmError:
            if self._fallback is None:
                raise
            await self._fallback.prepare()

    async def close(self) -> None:
        if self._parent:
            await self._parent.close()

    async def _fall_back(self, invocation: Invocation, ends: Ends, why: NotWarmError) -> Child:
        if self._fallback is None:
            raise PlanrunnerError(f"cannot start Bolt warm: {why}") from why
        child = await self._fallback.spawn(invocation, ends)
        if isinstance(why, NoRubyError):
            return child
        caveat = f"started without the transport guard, as the warm launcher is unavailable: {why}"
        return replace(child, caveat=caveat)

    async def _current(self) -> Parent:
        async with self._lock:
            upgraded = _versions(self._files) != self._versions
            if self._parent:
                if self._parent.alive and not upgraded:
                    return self._parent
                log.warning("warm_parent_replaced", why="Bolt changed" if upgraded else "it died")
                parent, self._parent = self._parent, None
                await parent.close()
            elif self._refusal and not upgraded and time.monotonic() < self._retry_at:
                raise self._refusal.with_traceback(None)
            self._parent = await self._start()
            return self._parent

    async def _start(self) -> Parent:
        # Taken first, so that an upgrade while Bolt is loading is noticed afterwards.
        before = dict(zip(self._files, _versions(self._files), strict=True))
        self._versions = list(before.values())
        try:
            parent = await Parent.start(self._recipe)
        except NotWarmError as error:
            if str(error) != str(self._refusal):
                effect = "runs use the plain launcher" if self._fallback else "runs wait"
                log.error("warm_launcher_unavailable", why=str(error), effect=effect)
            self._refusal, self._retry_at = error, time.monotonic() + _RETRY_PAUSE
            raise
        self._refusal = None
        self._files = [self._recipe.argv[0], *parent.files]
        now = zip(self._files, _versions(self._files), strict=True)
        self._versions = [before.get(path, version) for path, version in now]
        log.info("warm_parent_ready", bolt=parent.version, pid=parent.pid)
        return parent


def _versions(paths: Iterable[str]) -> list[tuple[int, int] | None]:
    def version(path: str) -> tuple[int, int] | None:
        try:
            found = os.stat(path)
        except OSError:
            return None
        return found.st_ino, found.st_ctime_ns

    return list(map(version, paths))
