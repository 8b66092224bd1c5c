"""How much of the host's memory is free, and how much is in use."""

from contextlib import suppress
from pathlib import Path


def available_mb(root: Path = Path("/")) -> float:
    """Return the least that the machine and our control groups (v2) allow, or infinity."""
    found = [float("inf")]
    with suppress(OSError, KeyError):
        found.append(_fields(root / "proc/meminfo")["MemAvailable:"] / 1024)
    with suppress(OSError):
        ours = Path((root / "proc/self/cgroup").read_text().rpartition("0::")[2].strip())
        for group in (root / f"sys/fs/cgroup{path}" for path in (ours, *ours.parents)):
            with suppress(OSError, KeyError, ValueError):  # such as `max`, for no limit
                limit, used = (int((group / f"memory.{n}").read_text()) for n in ("max", "current"))
                reclaimable = _fields(group / "memory.stat")["inactive_file"]
                found.append((limit - used + reclaimable) / 2**20)
    return min(found)


def used_bytes() -> int:
    """Return what all the host's processes hold, besides files."""
    with suppress(FileNotFoundError):  # only Linux has /proc
        return _fields(Path("/proc/meminfo"))["AnonPages:"] * 1024
    return 0


def _fields(path: Path) -> dict[str, int]:
    lines = map(str.split, path.read_text().splitlines())
    return {name: int(value) for name, value, *_unit in lines}
