"""The Bolt stand-in, for machines without Bolt.

It runs YAML plans made of message, task and plan steps, and refuses everything else by name. The
contract suite holds it to real Bolt's behaviour. It says nothing about Bolt's speed or memory.
"""

import shlex
import sys
from pathlib import Path


def install(folder: Path) -> Path:
    """Write a command in `folder` that stands in for `bolt`, and return its path."""
    command = folder / "bolt-stand-in"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {__name__} "$@"\n')
    command.chmod(0o755)
    return command
