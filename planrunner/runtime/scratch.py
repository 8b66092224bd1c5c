"""A private folder for a copy of the database, which must not outlive its command."""

import fcntl
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".planrunner-"
_NAME = "backup"


@contextmanager
def scratch_file(parent: Path) -> Iterator[Path]:
    """Give a path for a new file, and remove the file when the block ends or a signal comes.

    What a killed command left in `parent` is removed first. Only the main thread may call it.
    """
    _remove_leftovers(parent)
    try:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        error.filename = str(parent)  # the name that the user knows
        raise

    def end(number: int, _frame: object) -> None:
        # At once, since an exception would wait for the thread that is copying. Under its new
        # name, that thread can add no file to the folder.
        with suppress(OSError):
            shutil.rmtree(folder.rename(f"{folder}.ending"))
        os._exit(128 + number)

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # so not under nohup
                stack.callback(signal.signal, number, signal.signal(number, end))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(_in_use(folder))
        yield folder / _NAME


def _remove_leftovers(parent: Path) -> None:
    # A folder is locked before it has its file, so one that has only just been made is left alone.
    for folder in (file.parent for file in parent.glob(f"{_PREFIX}{'?' * 8}/{_NAME}")):
        with suppress(OSError):
            if not folder.is_symlink() and folder.stat().st_uid == os.geteuid():
                with _in_use(folder):
                    shutil.rmtree(folder)


@contextmanager
def _in_use(folder: Path) -> Iterator[None]:
    """Lock a folder. Raises OSError if a living process has it."""
    with (folder / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
