"""The OpenAPI description of the gateway's own routes, made from their handlers' declarations."""

import inspect
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct

from fabric.gateway.responses import json_response

F = TypeVar("F", bound=Callable[..., Any])


class Operation(NamedTuple):
    """What a route takes and gives. A `body` or a `reply` is the type of its JSON, or else a media type."""

    query: type[Struct] | None = None
    body: Any = None
    reply: Any = None
    status: int = 200


class ErrorDetails(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(Struct):
    error: ErrorDetails


def operation(
    *, query: type[Struct] | None = None, body: Any = None, reply: Any = None, status: int = 200
) -> Callable[[F], F]:
    """Puts a handler in the description. Its docstring says what it does."""

    def declare(handler: F) -> F:
        vars(handler)["operation"] = Operation(query, body, reply, status)
        return handler

    return declare


async def serve(request: web.Request) -> web.Response:
    return json_response(describe(request.app.router))


def describe(router: web.UrlDispatcher) -> dict[str, Any]:
    """Leaves out the routes that go to an engine, since their bodies are the engine's to define."""
    routes = list(_declared(router))
    types = [ErrorResponse, *(kind for *_, declared in routes for kind in _types(declared))]
    found, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, found, strict=True))

    def content(kind: Any) -> dict[str, Any]:
        if kind is None:
            return {}
        media = {kind: {}} if isinstance(kind, str) else {"application/json": {"schema": schemas[kind]}}
        return {"content": media}

    paths: dict[str, dict[str, Any]] = {}
    for method, path, text, declared in routes:
        summary, _, details = text.partition("\n\n")
        in_query = msgspec.structs.fields(declared.query) if declared.query else ()
        paths.setdefault(path, {})[method.lower()] = {
            "summary": summary,
            **({"description": details} if details else {}),
            "parameters": [
                *(
                    {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                    for name in re.findall(r"\{(\w+)\}", path)
                ),
                *(
                    {"name": f.encode_name, "in": "query", "required": f.required, "schema": schemas[f.type]}
                    for f in in_query
                ),
            ],
            **({"requestBody": {"required": True, **content(declared.body)}} if declared.body else {}),
            "responses": {
                str(declared.status): {"description": "Success", **content(declared.reply)},
                "default": {"description": "An error", **content(ErrorResponse)},
            },
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Fabric gateway", "version": metadata.version("inference-fabric")},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _declared(router: web.UrlDispatcher) -> Iterator[tuple[str, str, str, Operation]]:
    for route in router.routes():
        if route.resource and route.method != "HEAD" and hasattr(route.handler, "operation"):
            text = inspect.getdoc(route.handler) or ""
            yield route.method, route.resource.canonical, text, route.handler.operation


def _types(declared: Operation) -> Iterator[Any]:
    yield from (kind for kind in (declared.body, declared.reply) if not isinstance(kind, str | None))
    if declared.query:
        yield from (field.type for field in msgspec.structs.fields(declared.query))
