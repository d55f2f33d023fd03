"""The event stream of one Responses reply.

Engines leave things out: llama.cpp sends no indexes or sequence numbers and closes all its items at the
end, and neither it nor Ollama announces a reasoning part. `follow` fills in what is missing.
"""

import time

from fabric.protocol.json import Json, as_object, as_objects, as_string
from fabric.protocol.responses.items import (
    OUTPUT_TEXT,
    PART_TYPES,
    REASONING_TEXT,
    REFUSAL,
    OutputItem,
    OutputPart,
    PartType,
)
from fabric.protocol.responses.request import qualified_name
from fabric.protocol.stream import BaseEventStream, Channel, new_id
from fabric.protocol.translation import EventKind
from fabric.protocol.usage import reasoning_tokens

_BY_DELTA_EVENT = {f"{part.events}.delta": part for part in PART_TYPES}
_BY_NAME = {part.name: part for part in PART_TYPES}
_BY_CHANNEL = {"text": OUTPUT_TEXT, "reasoning": REASONING_TEXT, "refusal": REFUSAL}
_TEXT_EVENTS = {part.events for part in PART_TYPES}
_PART_EVENTS = ("response.content_part", "response.reasoning_summary_part", "response.reasoning_part")
_CALL_EVENTS = ("response.function_call_arguments", "response.custom_tool_call_input")
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
# The request's fields that a response repeats, with the value that stands for a missing one.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class ResponsesStream(BaseEventStream):
    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._response: Json = {}
        self._sequence_number = -1
        self._items: list[OutputItem] = []
        self._open_items: list[OutputItem] = []

    def delta_text(self, event: Json) -> str:
        return as_string(event.get("delta"))

    def with_delta_text(self, event: Json, text: str) -> Json:
        return event | {"delta": text}

    def follow(self, event: Json) -> EventKind:
        number = event.get("sequence_number")
        if isinstance(number, int):
            self._sequence_number = max(self._sequence_number, number)
        else:
            self._sequence_number += 1
        event_type = as_string(event.get("type"))
        if part_type := _BY_DELTA_EVENT.get(event_type):
            return self._follow_delta(event, part_type)
        subject, _, action = event_type.rpartition(".")
        if subject == "response":
            return self._follow_response(as_object(event.get("response")), action)
        if subject == "response.output_item":
            return self._follow_item(event, action)
        if subject in _PART_EVENTS and action == "added":
            return self._follow_part_added(event, f"{subject}.done")
        if subject in _PART_EVENTS or subject in _TEXT_EVENTS:
            if (item := self._find_item(event)) and item.parts:
                item.parts[-1].text_done = True
                if subject in _PART_EVENTS:
                    item.parts[-1].done_event = None
            return "structure"
        if subject in _CALL_EVENTS:
            if item := self._find_item(event):
                item.arguments.append(self.delta_text(event))
            return self._record_output("call")
        if subject:
            return self._record_output("other_output")
        return "ping" if event_type in ("ping", "keepalive") else "structure"

    def _find_item(self, event: Json) -> OutputItem | None:
        """The open item that an event names by id or by index. If it names none, the newest."""
        if len(self._open_items) > 1:
            item_id = event.get("item_id") or as_object(event.get("item")).get("id")
            for item in reversed(self._open_items):
                if (item_id and item_id == item.fields.get("id")) or item.index == event.get("output_index"):
                    return item
        return self._open_items[-1] if self._open_items else None

    def _add_item(self, fields: Json, event: Json) -> OutputItem:
        index = event.get("output_index")
        item = OutputItem(fields, index if isinstance(index, int) else self._next_output_index)
        self._items.append(item)
        self._open_items.append(item)
        return item

    @property
    def _next_output_index(self) -> int:
        return self._items[-1].index + 1 if self._items else 0

    def _follow_response(self, response: Json, action: str) -> EventKind:
        self._opened = True
        self._response |= response
        self.id = as_string(self._response.get("id"))
        self._record_usage(response.get("usage"))
        if action not in ("completed", "incomplete"):
            return "structure"
        self.ended = True
        return "end"

    def _follow_item(self, event: Json, action: str) -> EventKind:
        fields = as_object(event.get("item"))
        item = self._find_item(event) if action == "done" else None
        if item is None or item.fields.get("type") != fields.get("type"):
            item = self._add_item(fields, event)
        if action == "done":
            item.fields, item.done = fields, True
            self._open_items = [other for other in self._open_items if other is not item]
            # Output that arrived whole, with no deltas, is missing from `reasoning` and `text`.
            if not item.parts and any(
                fields.get(name) for name in ("content", "summary", "encrypted_content")
            ):
                self.resumable = False
        return item.kind if item.kind == "structure" else self._record_output(item.kind)

    def _item_for(self, event: Json, part_type: PartType) -> OutputItem:
        """The item that a part's event belongs to. It is made up if the engine never announced it."""
        item = self._find_item(event)
        if item and item.fields.get("type") == part_type.item_type:
            return item
        fields = _empty_item(part_type)
        return self._add_item(fields | {"id": event.get("item_id") or fields["id"]}, event)

    def _follow_part_added(self, event: Json, done_event: str) -> EventKind:
        fields = as_object(event.get("part"))
        part_type = _BY_NAME.get(as_string(fields.get("type")))
        if part_type is None:
            return self._record_output("other_output")
        item = self._find_item(event)
        if item and item.fields.get("type") == "reasoning" and part_type is OUTPUT_TEXT:
            part_type = REASONING_TEXT  # as older vLLM releases label it
        self._item_for(event, part_type).add_part(part_type, event, done_event)
        return self._record_output(part_type.kind)

    def _follow_delta(self, event: Json, part_type: PartType) -> EventKind:
        if not (text := as_string(event.get("delta"))):
            return "structure"
        item = self._item_for(event, part_type)
        part = item.open_part
        if part is None or part.type is not part_type:
            part = item.add_part(part_type, event, None)
        part.texts.append(text)
        return self._record_output(part_type.kind, text)

    def _write(self, event_type: str, **fields: object) -> None:
        self._emit({"type": event_type, "sequence_number": self._sequence_number + 1, **fields})

    def _write_start(self, model: str) -> None:
        response = self._response_json() | {"id": new_id("resp"), "model": model, "status": "in_progress"}
        self._write("response.created", response=response)
        self._write("response.in_progress", response=response)

    def _write_text(self, channel: Channel, text: str) -> None:
        part_type = _BY_CHANNEL[channel]
        item = self._open_items[-1] if self._open_items else None
        part = item.open_part if item else None
        # Comparing kinds continues reasoning that began as a summary in that same style.
        if item is None or part is None or part.type.kind != part_type.kind:
            item, part = self._open_part(part_type)
        self._write(f"{part.type.events}.delta", **item.address(part), delta=text, **_logprobs(part))

    def _open_part(self, part_type: PartType) -> tuple[OutputItem, OutputPart]:
        """Opens a part in a new item, or in the open one if that is of the right type and still empty."""
        item = self._open_items[-1] if self._open_items else None
        if item is None or item.parts or item.fields.get("type") != part_type.item_type:
            item = self._open_item(_empty_item(part_type))
        self._write(
            "response.content_part.added", **item.address(), content_index=0, part=part_type.to_json("")
        )
        return item, item.parts[-1]

    def _open_item(self, fields: Json) -> OutputItem:
        self._close_items("completed")
        self._write("response.output_item.added", output_index=self._next_output_index, item=fields)
        return self._items[-1]

    def _write_call(self, call_id: str, name: str) -> None:
        call = {"id": new_id("fc"), "type": "function_call", "status": "in_progress", "call_id": call_id}
        self._open_item(call | self._function_name(name) | {"arguments": ""})

    def _function_name(self, chat_name: str) -> Json:
        """Splits off the namespace that the request's translation joined to the name."""
        for tool in as_objects(self._request.get("tools")):
            for function in as_objects(tool.get("tools")):
                namespace, name = as_string(tool.get("name")), as_string(function.get("name"))
                if qualified_name(namespace, name) == chat_name:
                    return {"namespace": namespace, "name": name}
        return {"name": chat_name}

    def _write_arguments(self, arguments: str) -> None:
        self._write("response.function_call_arguments.delta", **self._items[-1].address(), delta=arguments)

    def _close_items(self, last_status: str) -> None:
        for item in list(self._open_items):
            if item.fields.get("type") == "function_call":
                # Clients parse the arguments, and chat sends none for a function without parameters.
                if not any(item.arguments) and last_status == "completed":
                    self._write("response.function_call_arguments.delta", **item.address(), delta="{}")
                call = {"name": item.fields.get("name"), "arguments": "".join(item.arguments)}
                self._write("response.function_call_arguments.done", **item.address(), **call)
            elif item.parts:
                self._close_part(item, item.parts[-1])
            status = last_status if item is self._items[-1] else "completed"
            self._write("response.output_item.done", output_index=item.index, item=item.to_json(status))

    def _close_part(self, item: OutputItem, part: OutputPart) -> None:
        address, text = item.address(part), part.text
        if not part.text_done:
            self._write(
                f"{part.type.events}.done", **address, **{part.type.text_field: text}, **_logprobs(part)
            )
        if part.done_event:
            self._write(part.done_event, **address, part=part.type.to_json(text))

    def _write_end(self, finish_reason: str) -> None:
        reason = _INCOMPLETE_REASONS.get(finish_reason)
        status = "incomplete" if reason else "completed"
        self._close_items(status)
        ending = {
            "status": status,
            "incomplete_details": {"reason": reason} if reason else None,
            "completed_at": None if reason else int(time.time()),
            "output": [item.fields for item in self._items],
            "usage": self._usage_json(),
        }
        event_type = "response.completed" if self.completes_at_limit else f"response.{status}"
        self._write(event_type, response=self._response_json() | ending)

    def _response_json(self) -> Json:
        """The response as the stream opened it, with the fields that the engine left out filled in."""
        echoed = {
            name: default if self._request.get(name) is None else self._request[name]
            for name, default in _ECHOED.items()
        }
        blank = {
            "object": "response",
            "created_at": int(time.time()),
            "model": as_string(self._request.get("model")),
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        # No engine holds a response that was written through chat, so none can be asked for it later.
        return blank | echoed | self._response | {"store": False}

    def _usage_json(self) -> Json:
        inputs, outputs = self.usage
        cached = min(self.cached_tokens, inputs)
        return {
            "input_tokens": inputs,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": outputs,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens(self._usage)},
            "total_tokens": inputs + outputs,
        }


def _empty_item(part_type: PartType) -> Json:
    fields = {"type": part_type.item_type, "status": "in_progress", "content": []}
    if part_type.item_type == "message":
        return {"id": new_id("msg"), "role": "assistant"} | fields
    return {"id": new_id("rs"), "summary": []} | fields


def _logprobs(part: OutputPart) -> Json:
    """The events of output text must have this field, even when it is empty."""
    return {"logprobs": []} if part.type is OUTPUT_TEXT else {}
