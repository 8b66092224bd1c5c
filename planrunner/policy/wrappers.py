"""The wrapper file: one plan, and who may run it, with what, and where."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from planrunner.duration import Duration
from planrunner.model import Priority, Terms
from planrunner.policy.targets import parse_targets
from planrunner.policy.type_parser import parse_type
from planrunner.policy.types import MismatchError, PuppetType, Sensitive
from planrunner.yamlfile import Count, Names, Section

NAME = re.compile(r"[a-z][a-z0-9_]*")


def _param_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-zA-Z0-9_]*", name):
        raise ValueError(
            "start the name with a lower-case letter and use only letters, digits and _;"
            " Bolt reads names that start with _ as options"
        )
    return name


def _qualified_name(name: str) -> str:
    if not all(map(NAME.fullmatch, name.split("::"))):
        raise ValueError("write a lower-case Puppet name, such as ops::restart_service")
    return name


ParamName = Annotated[str, AfterValidator(_param_name)]


class Param(Section):
    type: str
    description: str | None = None
    default: JsonValue = None

    @field_validator("type")
    @classmethod
    def _is_a_type(cls, source: str) -> str:
        parse_type(source)
        return source.strip()

    @model_validator(mode="after")
    def _default_fits(self) -> Self:
        try:
            if self.has_default:
                self.puppet_type.check(self.default)
        except MismatchError as error:
            raise ValueError(f"its default {error}; change the default or the type") from None
        return self

    @cached_property
    def puppet_type(self) -> PuppetType:
        return parse_type(self.type)

    @property
    def has_default(self) -> bool:
        return "default" in self.model_fields_set

    @property
    def required(self) -> bool:
        return not self.has_default and not self.puppet_type.accepts(None)

    @property
    def sensitive(self) -> bool:
        return isinstance(self.puppet_type, Sensitive)


class Nodes(Section):
    match: Names = Field(default_factory=list)
    max: Count | None = None


class Wrapper(Section):
    plan: Annotated[str, AfterValidator(_qualified_name)]
    description: str | None = None
    allow: Names = Field(default_factory=list)
    environments: Names = Field(default=["production"], min_length=1)
    params: dict[ParamName, Param] = Field(default_factory=dict)
    fixed: dict[ParamName, JsonValue] = Field(default_factory=dict)
    nodes: Nodes = Nodes()
    tasks: Names | None = None
    timeout: Duration = 3600
    queue_timeout: Duration | None = None
    priority: Priority = Priority.NORMAL
    max_concurrent: Count | None = None
    exclusive: bool = False
    on_drift: Literal["warn", "fail"] = "warn"
    console: bool = False

    @field_validator("params", "fixed", mode="before")
    @classmethod
    def _bare_heading_is_empty(cls, value: object) -> object:
        return {} if value is None else value

    @field_validator("tasks", mode="before")
    @classmethod
    def _bare_heading_allows_none(cls, value: object) -> object:
        """`tasks:` with every line commented out must not come to mean any task."""
        return [] if value is None else value

    @model_validator(mode="after")
    def _fixed_is_not_the_callers(self) -> Self:
        if both := sorted(self.params.keys() & self.fixed.keys()):
            raise ValueError(f"{both[0]} is under both params and fixed; keep one")
        return self

    @property
    def default_environment(self) -> str:
        names = (name for name in self.environments if not set(name) & set("*?["))
        return next(names, "production")

    @property
    def fixed_nodes(self) -> list[str]:
        """The nodes that an exclusive wrapper fixes, under one of Bolt's two names for targets."""
        names: list[str] = []
        for key in self.fixed.keys() & {"targets", "nodes"} if self.exclusive else ():
            with suppress(ValueError):
                names += parse_targets(self.fixed[key])
        return [n for n in names if any(fnmatchcase(n, p) for p in self.terms.node_patterns)]

    def allows_environment(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.environments)

    @property
    def terms(self) -> Terms:
        return Terms(
            plan=self.plan,
            timeout=self.timeout,
            node_patterns=[pattern.strip().lower() for pattern in self.nodes.match],
            max_nodes=self.nodes.max,
            tasks=self.tasks,
            priority=self.priority,
            max_concurrent=self.max_concurrent,
            exclusive=self.exclusive,
            on_drift=self.on_drift,
        )
