"""The POST routes: from a request to its reply."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from fabric.fleet import find_model
from fabric.protocol import routes
from fabric.testing import _dialects, _messages, _template, _tokenizer, _word_ids
from fabric.testing._chat import ChatReply
from fabric.testing._completion import PROBE
from fabric.testing._replies import FixedReply, PacedReply, embeddings, encode
from fabric.testing._responses import Conversations, ResponsesReply
from fabric.testing._types import TOKENIZER_ROUTES, ErrorStatus, Received, Settings

_ALWAYS_SERVED = (routes.CHAT, routes.COMPLETIONS, routes.EMBEDDINGS)
_GENERATING = (routes.CHAT, routes.COMPLETIONS, routes.RESPONSES, routes.MESSAGES)


def is_probe(request: Received) -> bool:
    return request.route in _GENERATING and PROBE.encode() in request.body


def reply_to(engine: Settings, request: Received, stored: Conversations) -> PacedReply:
    if request.route not in _routes(engine):
        raise ErrorStatus("no such route", 404)
    body, probe = json_object(request.body), is_probe(request)
    if "model" in body or request.route in _ALWAYS_SERVED:  # elsewhere, an empty body is malformed
        _check_model(engine, str(body.get("model")))
    with refusing_malformed():
        match request.route:
            case routes.CHAT | routes.COMPLETIONS:
                return ChatReply(engine, body, chat=request.route == routes.CHAT, probe=probe)
            case routes.RESPONSES:
                return ResponsesReply(engine, body, stored, probe=probe)
            case routes.MESSAGES:
                return _messages.MessagesReply(engine, body, probe=probe)
            case routes.COUNT_TOKENS:
                return FixedReply([encode(_messages.count_tokens(engine, body))])
            case "/tokenize":
                return FixedReply([encode(_tokenize(engine, body))])
            case "/detokenize":
                return FixedReply([encode({"prompt": _tokenizer.decode(body["tokens"])})])
            case _:
                return embeddings(body)


def error_body(route: str, message: str, status: int) -> dict[str, object]:
    shape = _messages.error_body if route.startswith(routes.MESSAGES) else _dialects.error_body
    return shape(message, status)


@contextlib.contextmanager
def refusing_malformed() -> Iterator[None]:
    """Bodies have no schema here, so a wrong one shows as an error in the code that reads it."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ErrorStatus(f"malformed request: {error!r}") from None


def json_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except ValueError as error:
        raise ErrorStatus(f"the body is not a JSON object: {error}") from None


def _tokenize(engine: Settings, body: dict[str, Any]) -> dict[str, object]:
    if "messages" in body:
        ids = _tokenizer.encode(_template.render(engine, body))
    else:
        ids = (_word_ids.encode if engine.tokenizer == "word" else _tokenizer.encode)(body["prompt"])
    return {"count": len(ids), "max_model_len": _dialects.CONTEXT, "tokens": ids}


def _routes(engine: Settings) -> tuple[str, ...]:
    served: tuple[str, ...] = _ALWAYS_SERVED
    if not engine.chat_only and engine.kind != "fastdeploy":
        served += (routes.RESPONSES, routes.MESSAGES, routes.COUNT_TOKENS)
    return served + TOKENIZER_ROUTES if engine.kind == "vllm" else served


def _check_model(engine: Settings, model: str) -> None:
    known = find_model(model, engine.models) if engine.kind == "ollama" else model in engine.models
    if not known and engine.kind != "llama.cpp":  # which ignores the name
        raise ErrorStatus(f"the model {model!r} does not exist", 404)
