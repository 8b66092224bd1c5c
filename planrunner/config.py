"""The service's config file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)
from yarl import URL

from planrunner import yamlfile
from planrunner.duration import Duration
from planrunner.errors import ConfigError
from planrunner.yamlfile import Count, Names, Section

DEFAULT_PATH = Path("/etc/planrunner/config.yaml")


class Address(NamedTuple):
    host: str
    port: int


def _address(value: object) -> Address:
    match = re.fullmatch(r"\[?([^\s/]+?)\]?:(\d{1,5})", str(value).strip())
    if not match or int(match[2]) > 65535:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8480")
    return Address(match[1], int(match[2]))


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("write a path")
    assert info.context is not None
    return Path(info.context["file"]).absolute().parent / value.strip()


def _command(value: object, info: ValidationInfo) -> Path:
    """Keep a bare name as it is, to be looked up on PATH."""
    path = _path(value, info)
    return path if "/" in str(value) else Path(path.name)


def _https(value: str) -> str:
    url = urlsplit(value.strip())
    if url.scheme != "https" or not url.hostname or url.port == 0 or "@" in url.netloc:
        raise ValueError("write an https URL, such as https://primary.example.com:8143")
    if url.path.strip("/") or url.query or url.fragment:
        raise ValueError(f"leave out the path: write https://{url.netloc}")
    return f"https://{url.netloc}"


def _split_paths(value: Any) -> Any:
    return [part for part in value.split(":") if part] if isinstance(value, str) else value


FilePath = Annotated[Path, PlainValidator(_path, json_schema_input_type=str)]
Command = Annotated[Path, PlainValidator(_command, json_schema_input_type=str)]
HttpsUrl = Annotated[str, AfterValidator(_https)]


class CodeConfig(Section):
    environments_dir: FilePath
    basemodulepath: Annotated[
        list[FilePath] | None, BeforeValidator(_split_paths, json_schema_input_type=str | list[str])
    ] = None
    poll_interval: Duration = 1
    quiet_period: Duration = 2
    submit_wait: Duration = 10
    check_plans: bool = True

    @property
    def base_modules(self) -> list[Path]:
        if self.basemodulepath is not None:
            return self.basemodulepath
        return [self.environments_dir.parent / "modules", Path("/opt/puppetlabs/puppet/modules")]


class RenewConfig(Section):
    login: str
    password_file: FilePath
    lifetime: Duration = 3600


class OrchestratorConfig(Section):
    url: HttpsUrl
    rbac_url: HttpsUrl | None = None
    cacert: FilePath
    token_file: FilePath | None = None
    renew: RenewConfig | None = None
    outage_limit: Duration = 600
    requests_per_second: Count = 100
    max_poll_interval: Duration = 10

    @property
    def rbac_base(self) -> str:
        return self.rbac_url or str(URL(self.url).with_port(4433))

    @model_validator(mode="after")
    def _has_a_token(self) -> Self:
        if self.token_file is None and self.renew is None:
            raise ValueError("add token_file, or renew with a login and a password_file")
        return self


class PuppetDbConfig(Section):
    url: HttpsUrl


class BoltConfig(Section):
    launcher: Literal["auto", "warm", "plain"] = "auto"
    command: Command | None = None
    ruby: Command | None = None
    env: dict[str, str] = Field(default_factory=dict)


class LimitsConfig(Section):
    max_running: Count = 150
    reserved_urgent: int | None = Field(default=None, ge=0, strict=True)
    max_per_requester: Count | None = None
    max_queued: Count = 10_000
    max_queued_per_requester: Count | None = None
    queue_timeout: Duration = 24 * 3600
    submits_per_minute: Count = 1200
    refusals_per_minute: Count = 120
    failed_logins_per_minute: Count = 10
    launches_per_second: Count = 20
    min_free_memory_mb: int = Field(default=256, ge=0, strict=True)
    min_free_disk_mb: int = Field(default=8, ge=0, strict=True)

    @model_validator(mode="after")
    def _leaves_a_slot(self) -> Self:
        if (self.reserved_urgent or 0) >= self.max_running:
            raise ValueError("make reserved_urgent less than max_running, which includes it")
        return self


class Config(Section):
    listen: Annotated[Address, PlainValidator(_address, json_schema_input_type=str)] = Field(
        default_factory=lambda: Address("127.0.0.1", 8480)
    )
    state_dir: FilePath
    rbac_dir: FilePath
    secrets_key_file: FilePath | None = None
    protected_nodes: Names = Field(default_factory=list)
    code: CodeConfig
    orchestrator: OrchestratorConfig
    puppetdb: PuppetDbConfig | None = None
    bolt: BoltConfig = Field(default_factory=BoltConfig)
    limits: LimitsConfig = Field(default_factory=LimitsConfig)
    _file: Path = PrivateAttr()

    @classmethod
    def load(cls, path: Path) -> "Config":
        config = yamlfile.load(path, cls)
        config._file = path
        if config.state_dir.resolve().is_relative_to(config.code.environments_dir.resolve()):
            raise config.error("state_dir", "it is inside code.environments_dir; move it out")
        return config

    @property
    def key_file(self) -> Path:
        return self.secrets_key_file or self.state_dir / "secrets.key"

    @property
    def runs_dir(self) -> Path:
        return self.state_dir / "runs"

    def error(self, key: str, problem: object) -> ConfigError:
        """Build the error for a key whose value is well formed but does not work."""
        return ConfigError(f"{self._file}: {key}: {problem}")
