"""/v1/responses, with vLLM's events. It shares no code with the fabric's translation, which it checks."""

import itertools
from typing import Any

from fabric.testing._completion import Completion, random_id
from fabric.testing._model import CallSlot, Field
from fabric.testing._replies import CREATED, BlockReply, encode, named_event
from fabric.testing._types import ErrorStatus, Settings

Conversations = dict[str, list[dict[str, Any]]]
"""The input and output items of each stored response, by its id."""
_STORED = 1000  # responses, so that a soak does not grow
_SAME_AS_CHAT = ("temperature", "seed", "stop", "parallel_tool_calls", "chat_template_kwargs", "min_tokens")


class ResponsesReply(BlockReply):
    def __init__(self, engine: Settings, body: dict[str, Any], stored: Conversations, *, probe: bool) -> None:
        previous, items = body.get("previous_response_id"), body["input"]
        if previous and previous not in stored:
            raise ErrorStatus(f"Response with id '{previous}' not found.", 404)
        self._input = stored.get(previous or "", []) + (
            [{"role": "user", "content": items}] if isinstance(items, str) else items
        )
        super().__init__(body, Completion(engine, _as_chat(body, self._input), probe=probe))
        self._stored = stored
        self._id = random_id("resp_")
        self._sequence = itertools.count()
        self._output: list[dict[str, Any]] = []
        self._item: dict[str, Any] = {}

    def _event(self, name: str, /, **fields: object) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._sequence), **fields)

    def _item_event(self, name: str, /, **fields: object) -> bytes:
        place = {} if self._item["type"] == "function_call" else {"content_index": 0}
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **place, **fields)

    def _response(self, status: str, **fields: object) -> dict[str, object]:
        body = self._body
        echoed = ("model", "instructions", "max_output_tokens", "previous_response_id", "temperature", "text")
        return {
            "id": self._id,
            "object": "response",
            "created_at": CREATED,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "tool_choice": body.get("tool_choice", "auto"),
            "tools": body.get("tools") or [],
            "usage": None,
            **{name: body.get(name) for name in echoed},
            **fields,
        }

    def _first_events(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def _start(self, field: Field) -> bytes:
        if isinstance(field, CallSlot):
            call = {"call_id": random_id("call_"), "name": field.name, "arguments": ""}
            self._item = {"type": "function_call", "id": random_id("fc_"), **call}
        elif field == "reasoning":
            self._item = {"type": "reasoning", "id": random_id("rs_"), "summary": [], "content": None}
        else:
            self._item = {"type": "message", "id": random_id("msg_"), "role": "assistant", "content": []}
        item = self._item | {"status": "in_progress"}
        added = self._event("output_item.added", output_index=len(self._output), item=item)
        if isinstance(field, CallSlot):
            return added
        return added + self._item_event("content_part.added", part=_part(field, ""))

    def _delta(self, field: Field, text: str) -> bytes:
        if isinstance(field, CallSlot):
            return self._item_event("function_call_arguments.delta", delta=text)
        if field == "reasoning":
            return self._item_event("reasoning_text.delta", delta=text)
        return self._item_event("output_text.delta", delta=text, logprobs=[])

    def _end(self, field: Field, text: str, cut_short: bool) -> bytes:
        item = self._item | {"status": "incomplete" if cut_short else "completed"}
        if isinstance(field, CallSlot):
            item["arguments"] = text
            data = self._item_event("function_call_arguments.done", name=field.name, arguments=text)
        else:
            part = _part(field, text)
            item["content"] = [part]
            logprobs: dict[str, object] = {"logprobs": []} if field == "content" else {}
            data = self._item_event(f"{part['type']}.done", text=text, **logprobs)
            data += self._item_event("content_part.done", part=part)
        data += self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        return data

    def ending(self, cached: int) -> bytes:
        cut_short = self._choice.finish_reason == "length"
        data = self.opening() + self._close_block(cut_short=cut_short)
        asked, written = self.prompt_tokens, self._choice.length
        usage = {
            "input_tokens": asked,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": asked + written,
        }
        status = "incomplete" if cut_short else "completed"
        response = self._response(status, usage=usage)
        if self._body.get("store") is not False:
            self._stored[self._id] = self._input + self._output
            if len(self._stored) > _STORED:
                del self._stored[next(iter(self._stored))]
        return (
            data + self._event(status, response=response) if self._streamed else encode(response | self.extra)
        )

    def error_event(self, engine: Settings, message: str, status: int) -> bytes:
        error = {"message": message, "type": "server_error", "param": None, "code": status}
        return named_event("error", sequence_number=next(self._sequence), error=error)


def _part(field: Field, text: str) -> dict[str, object]:
    if field == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _as_chat(body: dict[str, Any], items: list[dict[str, Any]]) -> dict[str, Any]:
    messages: list[dict[str, Any]] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    for item in items:
        match item.get("type", "message"):
            case "message":
                role = "system" if item["role"] == "developer" else item["role"]
                messages.append({"role": role, "content": item["content"]})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                messages[-1].setdefault("tool_calls", []).append({"function": item})
            case "function_call_output":
                messages.append({"role": "tool", "content": item["output"]})
            case "reasoning":
                pass  # the template leaves earlier reasoning out
            case other:
                raise ErrorStatus(f"input items of type {other!r} are not supported")
    choice = body.get("tool_choice")
    return {name: body.get(name) for name in _SAME_AS_CHAT} | {
        "messages": messages,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "max_tokens": body.get("max_output_tokens"),
        "tools": [{"function": tool} for tool in body.get("tools") or () if tool["type"] == "function"],
        "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
        "response_format": (body.get("text") or {}).get("format"),
    }
