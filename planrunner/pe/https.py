"""One JSON request to PE over verified TLS, and the three ways in which it can fail."""

import json
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp

from planrunner import __version__
from planrunner.errors import PlanrunnerError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)


class PeError(PlanrunnerError):
    """A request to PE did not succeed."""


class PeRefusedError(PeError):
    """PE answered with a 4xx, and so did nothing. `body` is in PE's error shape."""

    def __init__(self, status: int, body: Mapping[str, Any]) -> None:
        super().__init__(str(body["msg"]))
        self.status = status
        self.body = body


class NotSentError(PeError):
    """The request provably never reached PE."""


class NoAnswerError(PeError):
    """PE may or may not have acted on the request."""


def open_session(cacert: Path) -> aiohttp.ClientSession:
    """Open a session that trusts `cacert` alone. Raises OSError if that is no PEM certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cacert)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=context),
        timeout=_TIMEOUT,
        headers={"User-Agent": f"planrunner/{__version__}"},
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def request(
    session: aiohttp.ClientSession, url: str, body: object = None, token: str | None = None
) -> Any:
    """GET `url`, or POST `body` to it, and return the reply. Raises one of PeError's kinds."""
    method = "GET" if body is None else "POST"
    headers = {"X-Authentication": token} if token else {}
    try:
        # A redirect would carry the token to a host that nobody configured.
        async with session.request(
            method, url, json=body, headers=headers, allow_redirects=False
        ) as response:
            status, content = response.status, await response.read()
    except aiohttp.ClientConnectorCertificateError as error:
        raise NotSentError(
            f"cannot verify the certificate of {error.host}: {error.certificate_error};"
            " check orchestrator.cacert and the host's name"
        ) from error
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise NotSentError(f"cannot reach {url}: {error}") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NoAnswerError(f"no answer from {url}: {type(error).__name__}") from error
    return _reply(url, status, content)


def _reply(url: str, status: int, content: bytes) -> Any:
    try:
        reply = json.loads(content)
    except ValueError:
        reply = None
    if 400 <= status < 500:
        stated = reply if isinstance(reply, dict) else {}
        unstated = {"kind": "planrunner/pe-refused", "msg": f"{url} answered {status}"}
        raise PeRefusedError(status, unstated | stated)
    if status not in (200, 202) or reply is None:
        raise NoAnswerError(f"no usable answer from {url}: status {status}")
    return reply
