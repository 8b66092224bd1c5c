"""The parts of a request, read within limits and checked against their models."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from planrunner.errors import (
    InvalidError,
    MalformedError,
    TooLargeError,
    UnauthenticatedError,
    quoted,
    suggest,
)
from planrunner.jsontext import MAX_BYTES, parse_json
from planrunner.wire import IDEMPOTENCY_KEY

Model = TypeVar("Model", bound=BaseModel)


async def read_body(request: web.Request, model: type[Model]) -> Model:
    too_large = TooLargeError(
        "too-large", f"the body is over the limit of 1 MiB ({MAX_BYTES} bytes)"
    )
    if (request.content_length or 0) > MAX_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.content.iter_chunked(64 * 1024):
            body += chunk
            if len(body) > MAX_BYTES:
                raise too_large
    except (web.RequestPayloadError, ConnectionError) as error:
        raise MalformedError("malformed-body", "the body is cut off or badly encoded") from error
    fields = parse_json(bytes(body), "the body") if body else {}
    if not isinstance(fields, dict):
        raise MalformedError("malformed-json", "the body is not a JSON object")
    return _validated(model, fields, "field")


def read_query(request: web.Request, model: type[Model]) -> Model:
    return _validated(model, dict(request.query), "query parameter")


def bearer_token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise UnauthenticatedError("no-token", "send a token as `Authorization: Bearer TOKEN`")
    return token.strip()


def run_id(request: web.Request) -> str:
    return request.match_info["id"].strip().lower()


def idempotency_key(request: web.Request) -> str | None:
    key = request.headers.get("Idempotency-Key")
    if key is not None and not re.fullmatch(IDEMPOTENCY_KEY, key := key.strip()):
        message = "Idempotency-Key must be 1 to 255 printable ASCII characters"
        raise MalformedError("malformed-header", message)
    return key


def last_event_id(request: web.Request) -> int:
    text = request.headers.get("Last-Event-ID", "").strip() or "0"
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise MalformedError("malformed-header", "Last-Event-ID must be the id of an event")
    return int(text)


def _validated(model: type[Model], fields: Mapping[str, Any], what: str) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        faults = error.errors()
        fault = next((f for f in faults if f["type"] == "extra_forbidden"), faults[0])
        name = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            message = f"unknown {what} {quoted(name)}; {suggest(name, model.model_fields)}"
            raise InvalidError("unknown-field", message) from None
        pattern = fault["type"] == "string_pattern_mismatch"
        problem = "it holds a control character" if pattern else fault["msg"]
        raise InvalidError("invalid-field", f"{what} {quoted(name)}: {problem}") from None
