"""/v1/messages, with vLLM's events. It shares no code with the fabric's translation, which it checks."""

from typing import Any

import msgspec

from fabric.testing._completion import Completion, random_id
from fabric.testing._model import CallSlot, Field
from fabric.testing._replies import BlockReply, encode, named_event
from fabric.testing._types import ErrorStatus, Settings

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(message: str, status: int) -> dict[str, object]:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def count_tokens(engine: Settings, body: dict[str, Any]) -> dict[str, int]:
    return {"input_tokens": Completion(engine, _as_chat(body)).prompt_tokens}


class MessagesReply(BlockReply):
    def __init__(self, engine: Settings, body: dict[str, Any], *, probe: bool) -> None:
        if "max_tokens" not in body:
            raise ErrorStatus("max_tokens is required")
        super().__init__(body, Completion(engine, _as_chat(body), probe=probe))
        self._content: list[dict[str, Any]] = []
        self._block: dict[str, Any] = {}
        self._message = {
            "id": random_id("chatcmpl-"),
            "type": "message",
            "role": "assistant",
            "content": self._content,
            "model": body.get("model"),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": 0},
        }

    def _block_event(self, name: str, **fields: object) -> bytes:
        return named_event(f"content_block_{name}", index=len(self._content), **fields)

    def _first_events(self) -> bytes:
        return named_event("message_start", message=self._message)

    def _start(self, field: Field) -> bytes:
        if isinstance(field, CallSlot):
            self._block = {"type": "tool_use", "id": random_id("call_"), "name": field.name, "input": {}}
        else:
            kind = "thinking" if field == "reasoning" else "text"
            self._block = {"type": kind, kind: ""}
        return self._block_event("start", content_block=self._block)

    def _delta(self, field: Field, text: str) -> bytes:
        if isinstance(field, CallSlot):
            return self._block_event("delta", delta={"type": "input_json_delta", "partial_json": text})
        kind = self._block["type"]
        return self._block_event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _end(self, field: Field, text: str, cut_short: bool) -> bytes:
        block, data = self._block, b""
        if isinstance(field, CallSlot):
            block["input"] = msgspec.json.decode(text) if text.endswith("}") else {}
        else:
            block[block["type"]] = text
        if field == "reasoning":
            block["signature"] = random_id("")
            data = self._block_event(
                "delta", delta={"type": "signature_delta", "signature": block["signature"]}
            )
        data += self._block_event("stop")
        self._content.append(block)
        return data

    def ending(self, cached: int) -> bytes:
        data, choice = self.opening() + self._close_block(), self._choice
        reason = "stop_sequence" if choice.stop_string else _STOP_REASONS[choice.finish_reason]
        stop = {"stop_reason": reason, "stop_sequence": choice.stop_string}
        usage = {
            "input_tokens": self.prompt_tokens - cached,
            "output_tokens": choice.length,
            "cache_read_input_tokens": cached,
        }
        if not self._streamed:
            return encode({**self._message, **stop, "usage": usage, **self.extra})
        return data + named_event("message_delta", delta=stop, usage=usage) + named_event("message_stop")

    def ping(self) -> bytes:
        return self.opening() + named_event("ping")

    def error_event(self, engine: Settings, message: str, status: int) -> bytes:
        return self._close_block() + named_event("error", error=error_body(message, status)["error"])


def _as_chat(body: dict[str, Any]) -> dict[str, Any]:
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    choice = body.get("tool_choice") or {}
    thinking_off = (body.get("thinking") or {}).get("type") == "disabled"
    return {
        "messages": system + [turn for message in body["messages"] for turn in _turns(message)],
        "max_tokens": body.get("max_tokens"),
        "temperature": body.get("temperature"),
        "stop": body.get("stop_sequences"),
        "tools": [
            {"function": tool | {"parameters": tool.get("input_schema")}} for tool in body.get("tools") or ()
        ],
        "tool_choice": {"function": choice} if choice.get("type") == "tool" else choice.get("type"),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "response_format": (body.get("output_config") or {}).get("format"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": "none" if thinking_off else None,
    }


def _turns(message: dict[str, Any]) -> list[dict[str, Any]]:
    """One message can hold tool results as well as text. In a chat, each result is a message."""
    if isinstance(blocks := message["content"], str):
        return [message]
    results = [{"role": "tool", "content": b.get("content")} for b in blocks if b["type"] == "tool_result"]
    calls = [{"function": b | {"arguments": b["input"]}} for b in blocks if b["type"] == "tool_use"]
    parts = [block for block in blocks if block["type"] in ("text", "image")]
    rest = {"role": message["role"], "content": parts, "tool_calls": calls}
    return results if results and not parts else [*results, rest]
