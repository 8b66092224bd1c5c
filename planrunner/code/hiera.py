"""Hiera data that an environment's hiera.yaml keeps outside the environment."""

import os
from collections.abc import Callable
from pathlib import Path

import yaml


def relocated_config(environment: str, pin: Callable[[str], str]) -> str | None:
    """Return hiera.yaml as it has to read in a revision, or None if it serves unchanged.

    `pin` takes a live folder into the revision, and returns the way there. A folder that
    depends on a variable, or cannot be read, is left where it is, under its absolute name.
    """
    try:
        config = yaml.safe_load(Path(environment, "hiera.yaml").read_bytes())
        levels = [config.get("defaults") or {}]
        levels += [*(config.get("hierarchy") or []), *(config.get("plan_hierarchy") or [])]
        named = [level for level in levels if isinstance(level.get("datadir"), str)]
    except (FileNotFoundError, yaml.YAMLError, AttributeError, TypeError):  # Bolt will say why
        return None
    changed = False
    for level in named:
        live = os.path.normpath(os.path.join(environment, level["datadir"]))
        if os.path.normpath(level["datadir"]).startswith(("/", "..")):
            readable = "%{" not in live and os.access(live, os.R_OK | os.X_OK)
            level["datadir"], changed = pin(os.path.realpath(live)) if readable else live, True
    return yaml.safe_dump(config, sort_keys=False) if changed else None
