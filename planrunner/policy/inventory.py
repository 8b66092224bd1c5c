"""A Bolt inventory file, cut down to what is safe over PCP: groups, vars, facts and features."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from planrunner.errors import quoted, some_of
from planrunner.policy.nodes import LOCALHOST, is_certname

DATA_KEYS = {"vars": dict, "facts": dict, "features": list}
_TRANSPORT_KEYS = ("config", "plugin_hooks")
_IP_ADDRESS = re.compile(r"[\d.]+|.*:.*")


@dataclass(frozen=True)
class Inventory:
    content: dict[str, Any]
    """What Bolt gets. Each of its targets is a certname."""
    names: Mapping[str, list[str]]
    """The nodes of each group and alias, by its name in lower case."""
    notes: list[str]
    """What was ignored."""


def read_inventory(data: Any) -> Inventory:
    """Keep the safe parts of an inventory whose queries are resolved. Raises ValueError."""
    reader = _Reader()
    for group in groups_within(data):
        for target in group.get("targets") or []:
            reader.learn_aliases(target)
    content = reader.group(data)
    notes = []
    if reader.had_transports:
        notes.append("its transport settings are ignored, since every node is reached over PCP")
    if reader.dropped:
        notes.append(f"these targets are ignored, as no certnames: {some_of(reader.dropped)}")
    names = {alias.lower(): [node] for alias, node in reader.aliases.items()} | reader.members
    return Inventory(content, names, notes)


def groups_within(group: Any) -> Iterator[dict[str, Any]]:
    """Yield a group and all those below it. Raises ValueError if one is malformed."""
    if not isinstance(group, dict):
        raise ValueError("the file and each of its groups must be `key: value` lines")
    _refuse_plugins({key: group[key] for key in group.keys() & {"_plugin", "name"}})
    if isinstance(group.get("targets"), dict | str):
        group["targets"] = [group["targets"]]
    if isinstance(group.get("groups"), dict):
        group["groups"] = [group["groups"]]
    if not all(isinstance(group.get(key) or [], list) for key in ("targets", "groups")):
        raise ValueError("targets and groups must be lists")
    yield group
    for inner in group.get("groups") or []:
        yield from groups_within(inner)


@dataclass
class _Reader:
    aliases: dict[str, str] = field(default_factory=dict)
    members: dict[str, list[str]] = field(default_factory=dict)
    dropped: dict[str, None] = field(default_factory=dict)
    had_transports: bool = False

    def learn_aliases(self, target: Any) -> None:
        """A target is known by its certname, so the name that it has beside that is an alias."""
        if isinstance(target, dict) and (node := self._certname(target)):
            given = target.get("alias") or []
            for alias in [target.get("name"), *(given if isinstance(given, list) else [given])]:
                is_other = isinstance(alias, str) and alias.lower() != node
                if is_other and self.aliases.setdefault(str(alias), node) != node:
                    raise ValueError(f"{quoted(str(alias))} names two targets")

    def group(self, group: Mapping[str, Any], name: str | None = None) -> dict[str, Any]:
        targets: dict[str, dict[str, Any]] = {}
        for target in group.get("targets") or []:
            given = {"uri": self.aliases.get(target, target)} if isinstance(target, str) else target
            if node := self._certname(given):
                targets[node] = {"uri": node, **self._data(given), **targets.get(node, {})}
        inner = [self.group(each, _name_of(each)) for each in group.get("groups") or []]
        if name is None:
            for alias, node in self.aliases.items():
                targets.setdefault(node, {"uri": node}).setdefault("alias", []).append(alias)
        else:
            below = [node for each in inner for node in self.members[each["name"].lower()]]
            if name.lower() in self.members:
                raise ValueError(f"two groups have the name {quoted(name)}")
            self.members[name.lower()] = list(dict.fromkeys([*targets, *below]))
        kept = {**self._data(group), "targets": list(targets.values()), "groups": inner}
        return kept | {"name": name} if name else kept

    def _certname(self, target: Any) -> str | None:
        """Return the node that PCP would reach, or None if the target is no node."""
        if isinstance(target, dict):
            _refuse_plugins({k: v for k, v in target.items() if k not in _TRANSPORT_KEYS})
        address = (target.get("uri") or target.get("name")) if isinstance(target, dict) else None
        if not isinstance(address, str):
            raise ValueError("each target must be a name, or have a name or a uri")
        parts = urlsplit(address if "://" in address else f"//{address.strip()}")
        node = parts.hostname or ""
        if parts.scheme not in ("", "pcp") or parts.netloc.lower() != node:
            self.had_transports = True
        name = str(target.get("name", "")).lower()
        for_ssh = parts.scheme in ("ssh", "winrm") or _IP_ADDRESS.fullmatch(node)
        if for_ssh and "." in name and is_certname(name):
            return name  # the uri is only the way there, which PCP does not need
        if parts.scheme in ("", "pcp", "ssh", "winrm") and is_certname(node) and node != LOCALHOST:
            return node
        self.dropped[node or parts.scheme] = None  # not the whole URI, which may hold a password
        return None

    def _data(self, given: Mapping[str, Any]) -> dict[str, Any]:
        self.had_transports |= any(given.get(key) for key in _TRANSPORT_KEYS)
        kept = {key: given[key] for key in DATA_KEYS if given.get(key)}
        _refuse_plugins(kept)
        for key, value in kept.items():
            if not isinstance(value, DATA_KEYS[key]):
                raise ValueError(f"{key} must be a {'list' if key == 'features' else 'mapping'}")
        return kept


def _name_of(group: Mapping[str, Any]) -> str:
    if not (isinstance(name := group.get("name"), str) and name):
        raise ValueError("each group needs a name")
    return name


def _refuse_plugins(value: Any) -> None:
    """A plugin would run code or read files on the worker, and unseen by the journal."""
    if isinstance(value, dict) and "_plugin" in value:
        plugin = quoted(str(value["_plugin"]))
        raise ValueError(
            f"it uses the plugin {plugin}; only puppetdb works, and only under targets"
        )
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _refuse_plugins(inner)
