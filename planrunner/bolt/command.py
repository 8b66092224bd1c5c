"""Where the `bolt` command is."""

import shutil
from pathlib import Path

from planrunner.errors import PlanrunnerError

_USUAL = ("/opt/puppetlabs/bin/bolt", "/opt/puppetlabs/puppet/bin/bolt", "bolt")


class NoBoltError(PlanrunnerError):
    """There is no `bolt` to run."""


def find_bolt(configured: Path | None = None) -> Path:
    for candidate in [str(configured)] if configured else _USUAL:
        if found := shutil.which(candidate):
            return Path(found).absolute()
    if configured:
        raise NoBoltError(f"{configured} is not an executable file; give the path of `bolt`")
    raise NoBoltError(
        "cannot find bolt under /opt/puppetlabs or on PATH; install Puppet Bolt, or give its path"
    )
