"""Linux's Landlock, with which a process gives up access to files and to other processes.

It has only rules that allow, and each covers all beneath a folder. So to keep one path back, a
ruleset allows the path's siblings, and those of each folder above it.
"""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from planrunner.errors import PlanrunnerError

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_CHANGE_FOLDER = 0x1FF0  # to remove, and to make each kind of entry
_MOVE, _TRUNCATE, _CONNECT = 1 << 13, 1 << 14, 1 << 16
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _CONNECT
_SCOPE_SIGNALS = 2

HIDDEN = _READ_DIR
"""Names can be listed everywhere, or else no folder above a hidden one could be."""
READ_ONLY = HIDDEN | _EXECUTE | _READ_FILE | _CONNECT
OPEN = READ_ONLY | _WRITE_FILE | _CHANGE_FOLDER | _MOVE | _TRUNCATE
NO_SOCKETS = OPEN & ~_CONNECT

# The versions of Landlock that first had each.
_MOVES_SINCE, TRUNCATE_SINCE, SIGNALS_SINCE, SOCKETS_SINCE = 2, 3, 6, 9

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38

_WHY_NOT = {
    errno.ENOSYS: "this kernel has no Landlock, which came with Linux 5.13",
    errno.EOPNOTSUPP: "Landlock is not among the security modules in the kernel's lsm= option",
    errno.EPERM: "a system call filter refuses Landlock's calls",
}

# A ruleset takes hundreds of quick calls. They keep the interpreter's lock, since handing it to
# the database's thread and back each time would double their cost.
_libc = ctypes.PyDLL(None, use_errno=True)


class NoLandlockError(PlanrunnerError):
    """This process cannot use Landlock."""


def version() -> int:
    """Return the version of the kernel's Landlock. Raises NoLandlockError."""
    if sys.platform != "linux":
        raise NoLandlockError("only Linux has Landlock")
    try:
        return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError as error:
        raise NoLandlockError(_WHY_NOT.get(error.errno or 0, str(error))) from error


@contextmanager
def ruleset(access: Mapping[str, int], abi: int) -> Iterator[int]:
    """Give the descriptor of a ruleset. Raises OSError.

    `access` says what is allowed at and beneath some real paths, and the longest path counts.
    Elsewhere everything is allowed. A path need not exist, and then cannot be made.
    """
    handled = OPEN
    for right, since in (
        (_MOVE, _MOVES_SINCE),
        (_TRUNCATE, TRUNCATE_SINCE),
        (_CONNECT, SOCKETS_SINCE),
    ):
        if abi < since:
            handled &= ~right
    attributes = struct.pack("=QQQ", handled, 0, _SCOPE_SIGNALS if abi >= SIGNALS_SINCE else 0)
    descriptor = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        root = _Place()
        for path, rights in access.items():
            root.add(path, rights)
        for path, rights in root.rules("/", OPEN, ~handled):
            _allow(descriptor, path, rights)
        yield descriptor
    finally:
        os.close(descriptor)


def restrict(descriptor: int) -> None:
    """Hold this thread, and all that it starts, to a ruleset for good. Raises OSError."""
    _libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # or the next call fails
    _call(_RESTRICT_SELF, descriptor, 0)


@dataclass
class _Place:
    """A path that has rights of its own, or leads to one."""

    rights: int | None = None
    least_beneath: int = OPEN
    children: dict[str, "_Place"] = field(default_factory=dict)

    def add(self, path: str, rights: int) -> None:
        place = self
        for name in filter(None, path.split("/")):
            place.least_beneath &= rights
            place = place.children.setdefault(name, _Place())
        place.rights = rights

    def rules(self, path: str, inherited: int, allowed: int) -> Iterator[tuple[str, int]]:
        """Yield the rules for this path and those beneath it, beyond what is `allowed` above."""
        rights = inherited if self.rights is None else self.rights
        if whole := rights & self.least_beneath & ~allowed:
            yield path, whole
        allowed |= whole
        if rest := rights & ~allowed:
            with suppress(OSError), os.scandir(path) as entries:
                for entry in entries:
                    if entry.name not in self.children and not entry.is_symlink():
                        yield entry.path, rest if entry.is_dir() else rest & _FOR_FILES
        for name, child in self.children.items():
            yield from child.rules(os.path.join(path, name), rights, allowed)


def _allow(descriptor: int, path: str, rights: int) -> None:
    if (opened := _libc.open(os.fsencode(path), os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC)) < 0:
        if (code := ctypes.get_errno()) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise OSError(code, os.strerror(code), path)
        return  # it is gone, or out of this user's reach
    try:
        _add_rule(descriptor, opened, rights)
    finally:
        _libc.close(opened)


def _add_rule(descriptor: int, opened: int, rights: int) -> None:
    try:
        if rights:
            _call(_ADD_RULE, descriptor, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
    except OSError as error:
        if error.errno == errno.EINVAL and rights & ~_FOR_FILES:  # it is no folder
            _add_rule(descriptor, opened, rights & _FOR_FILES)
        elif error.errno != errno.EBADFD:  # a mounted namespace, to which rules do not apply
            raise


def _call(number: int, *arguments: int | bytes) -> int:
    wide = [each if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments]
    result: int = _libc.syscall(ctypes.c_long(number), *wide)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"Landlock: {os.strerror(code)}")
    return result
