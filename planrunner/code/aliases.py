"""Type aliases, which modules keep under `types/`."""

import re
from dataclasses import dataclass
from pathlib import Path

_HEAD = re.compile(r"^\s*type\s+[\w:]+\s*=", re.MULTILINE)


@dataclass(frozen=True)
class Aliases:
    modulepath: tuple[Path, ...]

    def __call__(self, name: str) -> str | None:
        """Return the expression that a name such as Stdlib::Port stands for, if a module has it."""
        module, *rest = name.lower().split("::")
        folder = next((path / module for path in self.modulepath if (path / module).is_dir()), None)
        if folder is None or not rest:
            return None
        try:
            text = folder.joinpath("types", *rest).with_suffix(".pp").read_text("utf-8-sig")
        except (OSError, UnicodeError):
            return None
        head = _HEAD.search(text)
        return text[head.end() :].strip() if head else None
