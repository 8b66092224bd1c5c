"""The options that every client command shares, and the client that they make."""

import asyncio
import functools
import os
import re
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from planrunner.cli.exits import Exit
from planrunner.client import Client, ServiceError, UnreachableError
from planrunner.errors import PlanrunnerError
from planrunner.printable import printable

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = (
    click.option(
        "--url",
        envvar="PLANRUNNER_URL",
        default="http://127.0.0.1:8480",
        show_default=True,
        show_envvar=True,
        help="The service.",
    ),
    click.option("--token-file", type=_FILE, help="Read the token here, not in PLANRUNNER_TOKEN."),
    click.option(
        "--cacert",
        type=_FILE,
        envvar="PLANRUNNER_CACERT",
        show_envvar=True,
        help="Trust this CA for an https URL.",
    ),
    click.option(
        "--format",
        "output",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        help="How to print the answer.",
    ),
)


def client_command(command: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Make a click callback of `async def command(client, as_json, ...)` and its exit code."""

    async def connected(url: str, token: str, cacert: Path | None, **arguments: Any) -> int | None:
        async with Client(url, token, _tls(cacert)) as client:
            try:
                return await command(client, **arguments)
            except (ServiceError, UnreachableError) as error:
                if isinstance(error, ServiceError) and error.problem.status < 500:
                    raise
                click.echo(f"Error: {printable(str(error))}", err=True)
                return Exit.UNAVAILABLE
            except ValidationError as error:
                fault = error.errors()[0]
                raise PlanrunnerError(f"{fault['loc'][0]}: {fault['msg']}") from error

    @functools.wraps(command)
    def callback(url: str, token_file: Path | None, output: str, **arguments: Any) -> None:
        work = connected(_url(url), _token(token_file), as_json=output == "json", **arguments)
        click.get_current_context().exit(asyncio.run(work) or 0)

    return functools.reduce(lambda function, option: option(function), _OPTIONS[::-1], callback)


def _url(url: str) -> str:
    if not re.fullmatch(r"(?i)https?://[^\s/@]+(/\S*)?", url.strip()):
        raise PlanrunnerError(
            "PLANRUNNER_URL or --url must look like https://planrunner.example.com"
        )
    return url.strip()


def _token(path: Path | None) -> str:
    token = os.environ.get("PLANRUNNER_TOKEN", "")
    if path:
        token = path.read_text(encoding="utf-8-sig", errors="replace")
    if not re.fullmatch(r"[!-~]+", token.strip()):
        source = path or "PLANRUNNER_TOKEN"
        raise PlanrunnerError(f"{source} holds no token; `planrunner token create` makes one")
    return token.strip()


def _tls(cacert: Path | None) -> ssl.SSLContext | None:
    try:
        return ssl.create_default_context(cafile=cacert) if cacert else None
    except OSError as error:
        raise PlanrunnerError(f"{cacert} is not a PEM certificate") from error
