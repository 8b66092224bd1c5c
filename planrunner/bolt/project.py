"""The Bolt project that is generated for each run."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from planrunner.bolt.launcher import Launch


def write_project(launch: Launch, log_path: str) -> None:
    folder = launch.folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    for private in (folder, folder / "home", folder / "tmp"):
        private.mkdir(mode=0o700)
    (folder / "token").touch(mode=0o600)
    (folder / "token").write_text(launch.gateway_token)
    (folder / "ca.pem").touch()  # Bolt wants a file here even for plain HTTP
    _write_yaml(folder / "bolt-project.yaml", _project(launch, log_path))
    _write_yaml(folder / "inventory.yaml", _inventory(launch))


def arguments(launch: Launch) -> list[str]:
    """Return Bolt's arguments. Only the plan's name and the folder vary; values go on stdin."""
    output = ["--format", "json", "--no-color"]
    return ["plan", "run", launch.plan, "--project", str(launch.folder), *output, "--params", "-"]


def environment(launch: Launch, extra: Mapping[str, str]) -> dict[str, str]:
    """Return Bolt's whole environment. BOLT_PROJECT, or files in HOME, would beat the project."""
    return {
        "PATH": os.environ.get("PATH", os.defpath),
        "LANG": "C.UTF-8",
        **extra,
        "HOME": str(launch.folder / "home"),
        "TMPDIR": str(launch.folder / "tmp"),
        "BOLT_DISABLE_ANALYTICS": "true",
    }


def _project(launch: Launch, log_path: str) -> dict[str, Any]:
    project = {
        "modulepath": [str(folder) for folder in launch.modulepath],
        "analytics": False,
        "save-rerun": False,
        "log": {
            "console": {"level": "fatal"},
            "bolt-debug.log": "disable",
            log_path: {"level": "info", "append": True},
        },
    }
    if launch.hiera_config:
        project["hiera-config"] = str(launch.hiera_config)
    return project


def _inventory(launch: Launch) -> dict[str, Any]:
    beyond_the_run = math.ceil(launch.timeout) + 60  # only the run's own timeout ends a wait
    pcp = {
        "service-url": launch.gateway_url,
        "token-file": str(launch.folder / "token"),
        "cacert": str(launch.folder / "ca.pem"),
        "task-environment": launch.environment,
        "job-poll-interval": 1,
        "job-poll-timeout": beyond_the_run,
        "read-timeout": beyond_the_run,
    }
    return {"config": {"transport": "pcp", "pcp": pcp}}


def _write_yaml(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(yaml.safe_dump(content), encoding="utf-8")
