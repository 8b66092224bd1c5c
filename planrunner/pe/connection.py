"""Requests to PE as the service's own user: paced, and retried where that is safe."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import tenacity

from planrunner.config import OrchestratorConfig
from planrunner.pacing import Pacer
from planrunner.pe.https import HugeReplyError, PeError, PeRefusedError, open_session, request
from planrunner.pe.token import TokenSource


class Connection:
    """Its methods raise PeError."""

    def __init__(
        self, config: OrchestratorConfig, kept: aiohttp.ClientSession, fresh: aiohttp.ClientSession
    ) -> None:
        self.config = config
        self.pacer = Pacer(config.requests_per_second)
        self._kept = kept
        self._fresh = fresh
        self._tokens = TokenSource(config, fresh)

    @classmethod
    @asynccontextmanager
    async def open(cls, config: OrchestratorConfig) -> AsyncIterator["Connection"]:
        """Raises OSError if `cacert` is no PEM certificate."""
        async with (
            open_session(config.cacert) as kept,
            open_session(config.cacert, keep_alive=False) as fresh,
        ):
            yield cls(config, kept, fresh)

    async def read(self, url: str, body: object = None, *, express: bool = False) -> Any:
        """Ask, once, something that changes nothing."""
        await self.pacer.turn(express=express)
        return await self._request(self._kept, url, body)

    async def read_patiently(self, url: str, body: object = None) -> Any:
        """Ask again and again, for as long as an outage may last."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(may_pass),
            wait=tenacity.wait_exponential(multiplier=0.25, max=5) + tenacity.wait_random(0, 0.25),
            stop=tenacity.stop_after_delay(self.config.outage_limit),
            reraise=True,
        )
        return await retrying(self.read, url, body)

    async def command(self, url: str, body: object) -> Any:
        """Send a command once. The caller has waited for the pacer.

        It gets a new connection: on a kept one that a restart of PE had closed, nobody could tell
        whether it had arrived.
        """
        return await self._request(self._fresh, url, body)

    async def anonymous(self, url: str, body: object) -> Any:
        """POST without our token."""
        return await request(self._fresh, url, body)

    async def _request(self, session: aiohttp.ClientSession, url: str, body: object) -> Any:
        token = await self._tokens.current()
        try:
            return await request(session, url, body, token)
        except PeRefusedError as error:
            # PE did nothing with a request that it could not authenticate.
            if error.status == 401 and (other := await self._tokens.replacement(token)):
                return await request(session, url, body, other)
            raise


def may_pass(error: BaseException) -> bool:
    if isinstance(error, PeRefusedError):
        return error.passing
    return isinstance(error, PeError) and not isinstance(error, HugeReplyError)
