"""Turns the SDK's arguments into a request and its job options, or says what is wrong with them."""

import json as jsonlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from fabric.errors import InvalidRequest
from fabric.jobs import JobOptions, Request
from fabric.protocol import routes

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
"""What the user says, or a whole conversation as chat messages."""

_OPTIONS = frozenset(JobOptions.__struct_fields__)


class GivenOptions(JobOptions, frozen=True, kw_only=True):
    """Over HTTP, an option that is given overrules the key's default, even with the fabric's own."""

    given: tuple[str, ...] = ()


def split(keywords: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[JobOptions, dict[str, Any]]:
    """The job options among the keywords, and the rest, which are fields of the body."""
    fields = {name: value for name, value in keywords.items() if name not in _OPTIONS}
    extra = fields.pop("extra_body", None) or {}
    if not isinstance(extra, Mapping):
        raise InvalidRequest(f"extra_body must be a dict, not {type(extra).__name__}")
    options = {name: value for name, value in keywords.items() if name in _OPTIONS and value is not None}
    return job_options({**defaults, **options}), {**fields, **extra}


def job_options(values: Mapping[str, Any]) -> JobOptions:
    """None leaves an option at its default, and a lone capability needs no list around it."""
    values = {name: value for name, value in values.items() if value is not None}
    if isinstance(values.get("requires"), str):
        values["requires"] = [values["requires"]]
    try:
        options = JobOptions.parse(values)
        msgspec.json.encode(options)
    except UnicodeEncodeError:
        raise InvalidRequest("Bad job option: its text is not valid Unicode") from None
    return GivenOptions(**msgspec.structs.asdict(options), given=tuple(values))


def encode(body: object) -> bytes:
    # Not msgspec, which would send NaN as null and bytes as base64 without a word.
    try:
        return jsonlib.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise InvalidRequest("The request has text that is not valid Unicode (a lone surrogate)") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"The request cannot be sent as JSON: {error}") from None


def model_name(model: object) -> str | None:
    if model is None or (isinstance(model, str) and model and encode(model)):
        return model
    raise InvalidRequest(f"model must be a model's name, not {model!r:.60}")


def messages(prompt: object, system: object = None) -> list[dict[str, Any]]:
    """Checks only what every engine demands: roles and content parts are theirs to judge."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes) or not prompt:
        raise InvalidRequest("A prompt must be a string, or a list of one or more chat messages")
    for number, message in enumerate(prompt):
        if not (isinstance(message, Mapping) and isinstance(role := message.get("role"), str) and role):
            raise InvalidRequest(
                f'messages[{number}] must be a dict like {{"role": "user", "content": "hi"}}'
            )
        content = message.get("content")
        if not (isinstance(content, str | list | tuple) or (content is None and role == "assistant")):
            raise InvalidRequest(f'messages[{number}] needs a "content" that is a string or a list of parts')
    if not isinstance(system, str | None):
        raise InvalidRequest(f"system must be a string, not {type(system).__name__}")
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, *map(dict, prompt)]


def chat(
    prompt: object,
    model: str | None,
    fields: Mapping[str, Any],
    *,
    streamed: bool,
    system: object = None,
    json: object = False,
) -> Request:
    if bool(fields.get("stream", streamed)) != streamed:
        raise InvalidRequest("Leave out `stream`: generate() gives the whole answer and stream() its chunks")
    if prompt is not None and "messages" in fields:
        raise InvalidRequest("Give a prompt or `messages`, not both")
    body = {**_response_format(json), **fields, "messages": messages(fields.get("messages", prompt), system)}
    if streamed:
        stream_options = fields.get("stream_options") or {}
        if not isinstance(stream_options, Mapping):
            raise InvalidRequest(f"stream_options must be a dict, not {type(stream_options).__name__}")
        body |= {"stream": True, "stream_options": {"include_usage": True, **stream_options}}
    return _for_model(routes.CHAT, body, model, streamed)


def _response_format(json: object) -> dict[str, Any]:
    if isinstance(json, Mapping):
        schema = {"name": "answer", "schema": dict(json)}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}
    if not isinstance(json, bool | None):
        raise InvalidRequest(f"json must be True or a JSON schema, not {type(json).__name__}")
    return {"response_format": {"type": "json_object"}} if json else {}


def embeddings(texts: object, model: str | None, fields: Mapping[str, Any]) -> Request:
    if isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping):
        texts = list(texts)
    if not isinstance(texts, str | list) or not texts:
        raise InvalidRequest("embed() needs a string, or a list of one or more")
    return _for_model(routes.EMBEDDINGS, {"input": texts, **fields}, model, streamed=False)


def _for_model(route: str, body: dict[str, Any], model: str | None, streamed: bool) -> Request:
    if model is not None:
        body = {"model": model} | body
    # An idempotency key is checked against the body's bytes, in which the order of keywords must not show.
    body = {name: body[name] for name in sorted(body, key=str)}
    return Request(route, encode(body), model_name(body.get("model") if model is None else model), streamed)


def service(
    route: object,
    body: object,
    model: str | None,
    fields: Mapping[str, Any],
    *,
    streamed: bool,
    content_type: str | None,
) -> Request:
    """A call to any route. Bytes go as they are, and anything else as JSON."""
    if not (isinstance(route, str) and route.startswith("/") and route.isprintable()):
        raise InvalidRequest(f"A route is a path such as /v1/rerank, not {route!r:.60}")
    if not (content_type is None or (isinstance(content_type, str) and content_type.isprintable())):
        raise InvalidRequest(f"content_type must be a type such as audio/wav, not {content_type!r:.60}")
    if isinstance(body, Mapping):
        body = merged = {**body, **fields}
        model = merged.get("model") if model is None else model
    elif fields:
        raise InvalidRequest(f"{', '.join(fields)}: not a job option, and the body is no dict to add it to")
    if isinstance(body, bytes | bytearray | memoryview):
        data, default_type = bytes(body), "application/octet-stream"
    else:
        data, default_type = encode(body), "application/json"
    return Request(route, data, model_name(model), streamed, content_type or default_type)
