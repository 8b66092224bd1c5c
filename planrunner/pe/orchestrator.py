"""The orchestrator's API, as the service's own PE user."""

from collections.abc import Mapping
from typing import Any

import aiohttp
import tenacity

from planrunner.config import OrchestratorConfig
from planrunner.model import JobState, Outcome
from planrunner.pe.https import PeError, PeRefusedError, request
from planrunner.pe.token import TokenSource

_ENDED = {"finished": JobState.FINISHED, "failed": JobState.FAILED, "stopped": JobState.STOPPED}
_OUTCOMES = {
    "new": Outcome.RUNNING,  # waiting for one of PE's task slots
    "ready": Outcome.RUNNING,
    "running": Outcome.RUNNING,
    "finished": Outcome.OK,
    "failed": Outcome.FAILED,
    "errored": Outcome.FAILED,
    "skipped": Outcome.SKIPPED,
}


class Orchestrator:
    def __init__(self, config: OrchestratorConfig, session: aiohttp.ClientSession) -> None:
        self._config = config
        self._session = session
        self._tokens = TokenSource(config, session)

    async def get(self, path: str, *, patient: bool = True) -> Any:
        """Read something. A patient read rides out an outage. Raises PeError."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_exponential(multiplier=0.25, max=5) + tenacity.wait_random(0, 0.25),
            stop=tenacity.stop_after_delay(self._config.outage_limit if patient else 0),
            reraise=True,
        )
        return await retrying(self._request, path, None)

    async def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """Send a command, which PE carries out at most once. Raises PeError."""
        return await self._request(path, body)

    async def _request(self, path: str, body: object) -> Any:
        url = f"{self._config.url}/orchestrator/v1/{path}"
        token = await self._tokens.current()
        try:
            return await request(self._session, url, body, token)
        except PeRefusedError as error:
            # PE did nothing with a request that it could not authenticate.
            if error.status == 401 and (other := await self._tokens.replacement(token)):
                return await request(self._session, url, body, other)
            raise


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, PeRefusedError):
        return error.status in (401, 429)  # somebody may be about to replace the token file
    return isinstance(error, PeError)


def job_state(details: Mapping[str, Any]) -> JobState:
    """Read the reply to `jobs/N`."""
    return _ENDED.get(details.get("state", ""), JobState.RUNNING)


def node_outcomes(reply: Mapping[str, Any]) -> dict[str, Outcome]:
    """Read the reply to `jobs/N/nodes`. A state that we have never heard of is unknown."""
    outcomes = {}
    for item in reply.get("items", []):
        outcome = _OUTCOMES.get(item.get("state"), Outcome.UNKNOWN)
        result = item.get("result")
        if outcome is Outcome.OK and isinstance(result, dict) and result.get("_error"):
            outcome = Outcome.FAILED
        outcomes[item.get("name")] = outcome
    return outcomes
