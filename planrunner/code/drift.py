"""Comparing code: a task in a revision with the live one that PE sends, or a whole module."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from planrunner.code.modulepath import read_modulepath
from planrunner.errors import CodeError
from planrunner.text.printable import printable


@dataclass(frozen=True)
class DriftCheck:
    """Compares a task in a run's revision with the live copy, which is what PE sends to nodes."""

    pinned: Sequence[Path]
    """The revision's module path."""
    environment: Path
    basemodulepath: Sequence[Path]

    def differences(self, task: str) -> list[str]:
        """Name the task's files that differ, or say why that is not known. It blocks."""
        try:
            live = _digests(task, read_modulepath(self.environment, self.basemodulepath))
            pinned = _digests(task, self.pinned)
        except (OSError, CodeError) as error:
            return [f"perhaps any, since they cannot be compared: {error}"]
        return sorted({name for name, _ in live.items() ^ pinned.items()})


def module_digests(module: str, modulepath: Sequence[Path]) -> dict[str, str]:
    """Hash each of a module's files, by its path within the module. Raises CodeError."""
    try:
        files = _files(module, modulepath)
        return {printable(label.partition("/")[2]): _digest(path) for label, path in files}
    except OSError as error:
        raise CodeError(f"cannot read {error.filename}: {error.strerror}") from error


def _digests(task: str, modulepath: Sequence[Path]) -> dict[str, str]:
    """Hash the task's metadata, its implementations, and the files that these ask for."""
    module, _, name = task.partition("::")
    found = {
        label: path
        for label, path in _files(f"{module}/tasks", modulepath, stem=name or "init")
        if label == f"{module}/tasks/{path.name}" and path.suffix not in (".md", ".conf")
    }
    if metadata := found.get(f"{module}/tasks/{name or 'init'}.json"):
        for reference in _references(module, metadata):
            found |= dict(_files(reference, modulepath))
    return {label: _digest(path) for label, path in found.items()}


def _references(module: str, metadata: Path) -> list[str]:
    with suppress(ValueError, TypeError, KeyError, AttributeError):  # PE will refuse the task
        fields = json.loads(metadata.read_bytes())
        implementations = fields.get("implementations", [])
        names = [f"{module}/tasks/{each['name']}" for each in implementations]
        return names + [
            str(f) for each in (fields, *implementations) for f in each.get("files", [])
        ]
    return []


def _files(
    reference: str, modulepath: Sequence[Path], stem: str | None = None
) -> Iterator[tuple[str, Path]]:
    """Yield what `module/path` names, a file or all in a folder, in the module's first copy.

    With `stem`, a folder's files count only if they have that name before their extension.
    """
    module, *rest = Path(reference).parts or ("",)
    if {"", "..", "/"} & {module, *rest}:
        return
    for folder in modulepath:
        if (folder / module).is_dir():
            start = folder.joinpath(module, *rest)
            below = [
                Path(top, name)
                for top, _, names in os.walk(start)
                for name in names
                if stem in (None, os.path.splitext(name)[0])
            ]
            files = filter(Path.is_file, [start, *below])
            yield from ((str(path.relative_to(folder)), path) for path in files)
            return


def _digest(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
