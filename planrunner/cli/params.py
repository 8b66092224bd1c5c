"""A run's parameters as they are given on the command line."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from planrunner.errors import PlanrunnerError, quoted
from planrunner.jsontext import MAX_BYTES, parse_json
from planrunner.policy.conversion import from_text
from planrunner.policy.type_parser import parse_type
from planrunner.wire import ParamInfo


def read_json_params(source: str) -> dict[str, Any]:
    """Read `--params`: JSON itself, `@file`, or `-` for standard input."""
    data: bytes | str = source
    what = "--params"
    if source == "-":
        data, what = sys.stdin.buffer.read(MAX_BYTES + 1), "standard input"
    elif source.startswith("@"):
        what = source[1:]
        try:
            with Path(what).expanduser().open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise PlanrunnerError(f"cannot read {what}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise PlanrunnerError(f"{what} is over the limit of 1 MiB")
    params = parse_json(data, what)
    if not isinstance(params, dict):
        raise PlanrunnerError(f'{what} is not a JSON object, such as {{"name": "value"}}')
    return params


def add_pairs(
    params: Mapping[str, Any], pairs: Sequence[str], declared: Mapping[str, ParamInfo]
) -> dict[str, Any]:
    """Add each `key=value`, converted by its type. The service judges unknown names."""
    result = dict(params)
    for number, pair in enumerate(pairs, 1):
        name, equals, text = pair.partition("=")
        name = name.strip()
        if not (name and equals):  # not quoted, since it may be a piece of a secret
            raise PlanrunnerError(
                f"parameter number {number} is not key=value; put no spaces around the =,"
                " and quote a value that has spaces"
            )
        if name in result:
            raise PlanrunnerError(f"parameter {quoted(name)} is given twice")
        info = declared.get(name)
        result[name] = from_text(text, parse_type(info.type)) if info else text
        if info and info.sensitive:
            warning = f"others on this host can see {name} on the command line; use --params -"
            click.echo(f"Warning: {warning}", err=True)
    return result
