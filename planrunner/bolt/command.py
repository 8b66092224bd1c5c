"""Where the `bolt` command is."""

import shutil
from pathlib import Path

from planrunner.errors import PlanrunnerError

_USUAL = ("/opt/puppetlabs/bin/bolt", "/opt/puppetlabs/puppet/bin/bolt", "bolt")
_PACKAGED_RUBY = Path("/opt/puppetlabs/bolt/bin/ruby")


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


def bolts_ruby(command: Path, configured: Path | None = None) -> list[str]:
    """Return the argv of a Ruby that loads this Bolt and exits, and that heeds RUBYOPT."""
    # The command in Puppet's packages clears Ruby's variables, so their Ruby is called directly.
    packaged = command.resolve().is_relative_to("/opt/puppetlabs") and _PACKAGED_RUBY.exists()
    ruby = configured or (_PACKAGED_RUBY if packaged else None)
    if ruby is None:
        return [str(command), "--version"]
    if not (found := shutil.which(ruby)):
        raise NoBoltError(f"{ruby} is not an executable file; give the path of Bolt's Ruby")
    return [found, "-e", "require 'bolt'; require 'bolt/cli'"]
