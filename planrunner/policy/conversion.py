"""Typed-in text, such as the value in `count=3`, converted by the parameter's type."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from planrunner.errors import MalformedError
from planrunner.jsontext import parse_json
from planrunner.policy import types
from planrunner.policy.types import PuppetType

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def from_text(text: str, expected: PuppetType) -> Any:
    """Return the first reading of `text` that is of the type.

    If none is, return the likeliest one, so that checking it names the real fault.
    """
    readings = [value for option in expected.alternatives() for value in _readings(text, option)]
    if expected.accepts(None) and text.strip().lower() in ("", "undef", "null"):
        readings.append(None)
    readings.append(text)
    return next(filter(expected.accepts, readings), readings[0])


def _readings(text: str, expected: PuppetType) -> Iterator[Any]:
    word = text.strip()
    match expected:
        case types.String() | types.Pattern():
            yield text
        case types.Enum(choices):
            alike = [choice for choice in choices if choice.lower() == word.lower()]
            yield alike[0] if len(alike) == 1 else text
        case types.Number(kinds):
            yield from _numbers(word, kinds)
        case types.Kind(kinds) if kinds == (bool,):
            yield _BOOLEANS.get(word.lower(), text)
        case types.Array() if not word.startswith("["):
            parts = word.split(",") if word else []
            yield [from_text(part.strip(), expected.item(at)) for at, part in enumerate(parts)]
        case types.TargetSpec() if not word.startswith("["):
            yield text
        case _ if expected != types.UNDEF:
            with suppress(MalformedError):
                yield parse_json(word, "the value")


def _numbers(word: str, kinds: tuple[type, ...]) -> Iterator[float]:
    if int in kinds and re.fullmatch(r"[-+]?[0-9]{1,100}", word):
        yield int(word)
    elif re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", word) and math.isfinite(
        float(word)
    ):
        yield float(word)
