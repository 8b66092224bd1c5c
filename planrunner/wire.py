"""The bodies of the HTTP API that are not plain records. The OpenAPI document is built on them."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from planrunner.model import Environment, Record, RunSummary, State

IDEMPOTENCY_KEY = r"[ -~]{1,255}"

Name = Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f]*$")]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RunRequest(Request):
    """A request to run a wrapper."""

    wrapper: Name
    params: dict[str, Any] = Field(default_factory=dict, description="The wrapper's parameters.")
    environment: Name | None = Field(default=None, description="Default: the wrapper's first.")
    reason: Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")] | None = None


class RunQuery(Request):
    state: State | None = None
    wrapper: Name | None = None
    limit: int = Field(default=50, ge=1, le=500)
    cursor: int | None = Field(default=None, ge=0, lt=2**63, description="A page's `next_cursor`.")


class RunPage(Record):
    """Runs, newest first."""

    items: list[RunSummary]
    next_cursor: int | None = Field(description="Null on the last page.")


class ParamInfo(Record):
    type: str = Field(description="A Puppet type.")
    description: str | None
    required: bool
    sensitive: bool
    default: Any = Field(description="Null if there is none, and masked if it is sensitive.")


class WrapperInfo(Record):
    """What a caller needs to know to run a wrapper."""

    name: str
    description: str | None
    environments: list[str]
    params: dict[str, ParamInfo]
    nodes: list[str] = Field(description="Patterns for the nodes that a run may touch.")
    max_nodes: int | None
    timeout_seconds: float


class WrapperList(Record):
    items: list[WrapperInfo]


class PublishRequest(Request):
    """Word that a deploy has ended."""

    environments: list[Name] = Field(default=[], max_length=1000, description="Empty means all.")
    force: bool = Field(
        default=False, strict=True, description="Publish even if r10k marked the deploy as failed."
    )


class CodeManagerHook(BaseModel):
    """What Code Manager posts after it deploys an environment. Other fields are ignored."""

    environment: Name
    signature: Name | None = Field(default=None, alias="deploy-signature")
    status: str = "complete"


class EnvironmentList(Record):
    items: list[Environment]
    announced: bool = Field(description="Whether an announced deploy has yet to be dealt with.")


class Status(Record):
    status: str


class Problem(Record):
    """An error, as RFC 9457 lays it out."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str = Field(description="A stable name for the cause, such as `unknown-wrapper`.")
