"""Node names in callers' values."""

import re
from collections.abc import Iterator
from typing import Any

from planrunner.errors import quoted
from planrunner.jsontext import leaves

_SEPARATORS = re.compile(r"[\s,]+")
_CERTNAME = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,254}")
_OTHER_TRANSPORT = re.compile(
    r"(?<![^\s,])localhost(?![^\s,])"
    r"|(?<![\w+.-])(?i:local|remote|ssh|winrm|docker|podman|lxd|jail)://"
)


class Targets(list[str]):
    """A checked list of certnames. The class marks it among a run's other values."""


class Node(str):
    """One checked certname, for a plan that takes no list."""


def is_certname(name: str) -> bool:
    return _CERTNAME.fullmatch(name) is not None


def parse_targets(value: object) -> Targets:
    """Read certnames as people paste them, in order and without repeats. Raises ValueError."""
    names = dict.fromkeys(_words(value))
    if not names:
        raise ValueError("names no node")
    for name in names:
        if name in ("all", "localhost") or not is_certname(name):
            raise ValueError(
                f"holds {quoted(name)}, which is not a certname; name each node in full,"
                " without globs, groups or URIs"
            )
    return Targets(names)


def _words(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from filter(None, _SEPARATORS.split(value.lower()))
    elif isinstance(value, list):
        for item in value:
            yield from _words(item)
    else:
        raise ValueError("expects certnames, as text or a list of texts")


def named_nodes(value: Any) -> Iterator[str]:
    """Yield the certnames of every `Targets` in a checked value."""
    if isinstance(value, Targets):
        yield from value
    elif isinstance(value, Node):
        yield str(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from named_nodes(item)


def leaves_pcp(value: Any) -> bool:
    """Tell whether any text in `value` would take Bolt off PCP if a plan used it as a target.

    Bolt reads `localhost` and `local://x` as the service's own host, even from a plain String.
    """
    texts = (leaf for leaf in leaves(value, keys=True) if isinstance(leaf, str))
    return any(map(_OTHER_TRANSPORT.search, texts)) or _configures_a_target(value)


def _configures_a_target(value: Any) -> bool:
    """A plan that hands a Hash to Target.new or set_config lets it choose the transport."""
    if isinstance(value, dict):
        chooses = value.get("transport", "pcp") != "pcp" or "service-url" in value
        return chooses or any(map(_configures_a_target, value.values()))
    return isinstance(value, list) and any(map(_configures_a_target, value))
