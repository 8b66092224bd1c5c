"""Whether a run could decrypt the values of each eyaml level in the wrappers' environments."""

import asyncio
import glob
import os
import re
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from planrunner import service
from planrunner.bolt.repo import Repo
from planrunner.code import hiera
from planrunner.code.boltproject import read_project
from planrunner.config import Config
from planrunner.doctor.dry_run import DryRun, try_plan
from planrunner.doctor.finding import Finding, fault, ok, warning
from planrunner.errors import CodeError, ConfigError
from planrunner.pe.results import APPLY
from planrunner.runtime.concurrency import finish_in_thread

_SUBJECT = "eyaml"
_BACKEND = "eyaml_lookup_key"
_ENCRYPTED = re.compile(r"ENC\[\w+,[A-Za-z0-9+/=\s]+\]")
_FIX = "install hiera-eyaml in Bolt's Ruby, and let the service's user read the level's keys"


class _Level(NamedTuple):
    environment: Path
    name: str
    options: dict[str, Any]
    sample: str | None
    """One of its encrypted values."""
    needed: bool
    """Whether plans surely read it. Many repos have secrets only for the agents' own catalogs."""


async def check(config: Config) -> AsyncIterator[Finding]:
    """Have Bolt decrypt one value with each set of keys. The value is never shown."""
    for level in await asyncio.to_thread(_levels, config):
        tried = await _decrypt(config, level)
        where = f"the level '{level.name}' of {level.environment.name}"
        if not tried.returned:
            said = " ".join(_ENCRYPTED.sub("ENC[...]", tried.said.replace("\\n", "")).split())
            text = f"lookups through {where} fail, and Bolt said: {said[-700:]}"
            if level.needed:
                yield fault(_SUBJECT, text, _FIX)
            else:
                yield warning(_SUBJECT, text, f"if plans look values up, {_FIX}")
        elif level.sample:
            yield ok(_SUBJECT, f"Bolt decrypts a value of {where}")
        else:
            yield ok(_SUBJECT, f"Bolt loads hiera-eyaml; {where} has no value to try its keys on")


def _levels(config: Config) -> list[_Level]:
    try:
        wrappers = service.read_policy(config).wrappers.values()
    except ConfigError:  # another check names that, and unreadable code too
        return []
    applying = {each.default_environment for each in wrappers if APPLY in (each.tasks or [])}
    found: dict[tuple[str, str], _Level] = {}
    for name in sorted({wrapper.default_environment for wrapper in wrappers if not wrapper.task}):
        with suppress(CodeError, OSError):
            levels = _levels_of(config.code.environments_dir / name, applies=name in applying)
            for level in sorted(levels, key=lambda each: (each.needed, bool(each.sample))):
                found[name, repr(level.options)] = level  # the last one tells the most
    return list(found.values())


def _levels_of(environment: Path, *, applies: bool) -> Iterator[_Level]:
    path = read_project(environment).hiera_config
    config = hiera.read_config(path)[0] or {}
    hiera.anchor_options(config, environment)
    usual = hiera.defaults(config)
    for level in hiera.levels(config):
        own_backend = {"data_hash", "lookup_key", "data_dig", "hiera3_backend"} & level.keys()
        if (level if own_backend else usual).get("lookup_key") == _BACKEND:
            options = level.get("options") or usual.get("options") or {}
            sample = next(_encrypted_values(path.parent, config, level), None)
            needed = applies or level in (config.get("plan_hierarchy") or [])
            yield _Level(environment, str(level.get("name")), options, sample, needed)


def _encrypted_values(folder: Path, config: hiera.Config, level: hiera.Config) -> Iterator[str]:
    for holder, key, _ in hiera.locations(level):
        pattern = re.sub(r"%\{.*?\}", "*", os.path.join(hiera.datadir(config, level), holder[key]))
        for name in glob.iglob(pattern, root_dir=folder, recursive=True):
            with suppress(OSError):
                text = re.sub(r"(?m)^\s*#.*", "", (folder / name).read_text(errors="replace"))
                yield from ("".join(value.split()) for value in _ENCRYPTED.findall(text))


def _write_hiera(folder: Path, level: _Level) -> None:
    only = {"name": "check", "lookup_key": _BACKEND, "datadir": ".", "path": "data.yaml"}
    settings = {"version": 5, "plan_hierarchy": [only | {"options": level.options}]}
    (folder / "hiera.yaml").write_text(hiera.text_of(settings))
    (folder / "data.yaml").write_text(yaml.safe_dump({"secret": level.sample or "plain"}))


async def _decrypt(config: Config, level: _Level) -> DryRun:
    repo = Repo(level.environment, level.environment / ".resource_types")
    with tempfile.TemporaryDirectory(prefix="planrunner-") as folder:
        await finish_in_thread(_write_hiera, Path(folder), level)
        return await try_plan(config, "planrunner_doctor::secret", Path(folder, "hiera.yaml"), repo)
