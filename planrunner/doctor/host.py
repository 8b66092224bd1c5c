"""The database, and what the machine has to spare."""

import asyncio
import os
import resource
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from planrunner import service
from planrunner.config import Config
from planrunner.db import migrating
from planrunner.db.sqlite import FILE_NAME
from planrunner.doctor.finding import Finding, fault, ok, warning
from planrunner.errors import PlanrunnerError
from planrunner.runtime.host_memory import available_mb
from planrunner.store import freezes, workers

_MB_FOR_THE_SERVICE = 300
_MB_FOR_A_RUN = {"plain": 70, "warm": 25}
_DESCRIPTORS_FOR_A_RUN = 8
_COMFORTABLE_DISK_MB = 1024


async def check(config: Config) -> AsyncIterator[Finding]:
    """Check the database, disk space, memory, the limit on open files, and the user."""
    yield await _database(config)
    for folder in dict.fromkeys(filter(None, [config.state_dir, config.scratch_dir])):
        yield _disk(folder, config.limits.min_free_disk_mb)
    yield _memory(config)
    yield _descriptors(config.limits.max_running)
    if os.geteuid() == 0:
        text = "this is root, which can read what the service's user cannot, and so would plans"
        yield warning("User", text, "run both the service and this command as a user of its own")


async def _database(config: Config) -> Finding:
    path = config.state_dir / FILE_NAME
    if config.database is None and not await asyncio.to_thread(os.path.exists, path):
        return ok("Database", f"{path} will be made at the first start")
    try:
        async with service.database_on_host(config, create=False) as database:
            name = database.backend.name
            if await database.write(migrating.is_behind):
                return ok("Database", f"{name} will be migrated at the next start")
            living = await database.read(workers.living)
            frozen = await database.read(freezes.current)
    except PlanrunnerError as error:
        remote = "check database and database_password_file, and that the server runs"
        return fault("Database", error, remote if config.database else f"check {path}")
    if frozen:
        return warning("Database", frozen[0].describe(), "`planrunner thaw` lets runs start again")
    return ok("Database", f"{name} takes writes; running workers: {len(living)}")


def _disk(folder: Path, least_mb: int) -> Finding:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    try:
        with tempfile.TemporaryDirectory(dir=nearest) as trial:
            Path(trial, "file").touch()
            os.link(Path(trial, "file"), Path(trial, "link"))
    except OSError as error:
        fix = "give it to the service's user, on a file system with hard links"
        return fault("Disk", f"cannot write {folder}: {error.strerror}", fix)
    free = shutil.disk_usage(nearest).free // 2**20
    text = f"{folder} has {free:,} MiB free"
    if free >= max(least_mb, _COMFORTABLE_DISK_MB):
        return ok("Disk", text)
    fix = "free some, or shorten retention"
    return fault("Disk", text, fix) if free < least_mb else warning("Disk", text, fix)


def _memory(config: Config) -> Finding:
    limits, free = config.limits, available_mb()
    each = _MB_FOR_A_RUN["plain" if config.bolt.launcher == "plain" else "warm"]
    needed = _MB_FOR_THE_SERVICE + limits.min_free_memory_mb + each * limits.max_running
    text = f"{free:,.0f} MiB are free, and {limits.max_running} runs need about {needed:,}"
    if free >= needed:
        return ok("Memory", text)
    judge = fault if free < limits.min_free_memory_mb else warning
    return judge("Memory", text, "add memory, or lower limits.max_running")


def _descriptors(max_running: int) -> Finding:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 256 + _DESCRIPTORS_FOR_A_RUN * max_running
    if most == resource.RLIM_INFINITY or most >= needed:
        return ok("Descriptors", f"the hard limit allows the {needed:,} that may be needed")
    text = f"the hard limit is {most:,}, and {max_running} runs need {needed:,}"
    return fault("Descriptors", text, "raise it (LimitNOFILE=65536), or lower limits.max_running")
