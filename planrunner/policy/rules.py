"""All the roles and wrappers in `rbac_dir`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from planrunner import yamlfile
from planrunner.errors import ConfigError, ForbiddenError, NotFoundError, quoted, suggest
from planrunner.policy.roles import Caller, Roles
from planrunner.policy.wrappers import NAME, Wrapper


@dataclass(frozen=True)
class Policy:
    roles: Roles
    wrappers: Mapping[str, Wrapper]

    def wrappers_for(self, caller: Caller) -> dict[str, Wrapper]:
        return {
            name: wrapper
            for name, wrapper in self.wrappers.items()
            if caller.roles.intersection(wrapper.allow)
        }

    def wrapper_for(self, caller: Caller, name: str) -> Wrapper:
        """Return a wrapper that the caller may run. Raises NotFoundError or ForbiddenError."""
        allowed = self.wrappers_for(caller)
        if name in allowed:
            return allowed[name]
        if name in self.wrappers:
            message = f"{caller.user} has no role that may run the wrapper {quoted(name)}"
            raise ForbiddenError("wrapper-not-allowed", message)
        message = f"unknown wrapper {quoted(name)}; {suggest(name, allowed)}"
        raise NotFoundError("unknown-wrapper", message)


def load_policy(rbac_dir: Path) -> Policy:
    """Read the whole folder. Raises ConfigError, with one line for each fault."""
    roles = yamlfile.load(rbac_dir / "roles.yaml", Roles)
    wrappers: dict[str, Wrapper] = {}
    faults = []
    for path in wrapper_files(rbac_dir):
        try:
            if path.stem in wrappers:
                raise ConfigError(f"{path}: another file has the name {path.stem}; keep one")
            wrappers[path.stem] = _load_wrapper(path, roles)
        except ConfigError as error:
            faults.append(str(error))
    if faults:
        raise ConfigError("\n".join(faults))
    return Policy(roles, wrappers)


def wrapper_files(rbac_dir: Path) -> list[Path]:
    folder = rbac_dir / "wrappers"
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        mend = "make it a readable folder with one YAML file for each wrapper"
        raise ConfigError(f"{folder}: cannot list it: {error.strerror}; {mend}") from error
    return [p for p in paths if p.suffix.lower() in (".yaml", ".yml") and p.name[0] != "."]


def _load_wrapper(path: Path, roles: Roles) -> Wrapper:
    if not NAME.fullmatch(path.stem):
        raise ConfigError(
            f"{path}: the file's name is the wrapper's name; rename it to lower-case letters,"
            " digits and _, starting with a letter"
        )
    wrapper = yamlfile.load(path, Wrapper)
    for role in wrapper.allow:
        if role not in roles.root:
            raise ConfigError(
                f"{path}: allow: roles.yaml has no role {quoted(role)}; {suggest(role, roles.root)}"
            )
    return wrapper
