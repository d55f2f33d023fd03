"""The event stream of one Messages reply."""

from dataclasses import dataclass

from fabric.protocol.json import Json, as_object, as_string
from fabric.protocol.stream import BaseEventStream, Channel, new_id
from fabric.protocol.translation import EventKind
from fabric.protocol.usage import reasoning_tokens

_BLOCK_KINDS: dict[str, EventKind] = {"text": "text", "thinking": "reasoning", "tool_use": "call"}


@dataclass
class _Block:
    type: str
    signed: bool = False

    @property
    def kind(self) -> EventKind:
        return _BLOCK_KINDS.get(self.type, "other_output")


class MessagesStream(BaseEventStream):
    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._open_blocks: dict[int, _Block] = {}
        """By index. There may be several, because llama.cpp stops all its blocks at the end."""
        self._last_index = -1
        self._has_calls = False
        self._refused = False

    def delta_text(self, event: Json) -> str:
        delta = as_object(event.get("delta"))
        return as_string(delta.get(_text_field(delta)))

    def with_delta_text(self, event: Json, text: str) -> Json:
        delta = as_object(event.get("delta"))
        return event | {"delta": delta | {_text_field(delta): text}}

    def follow(self, event: Json) -> EventKind:
        match event.get("type"):
            case "content_block_delta":
                return self._follow_delta(event)
            case "content_block_start":
                return self._follow_block_start(event)
            case "content_block_stop":
                block = self._open_blocks.pop(self._index(event), None)
                if block and block.kind in ("call", "other_output"):
                    return block.kind
            case "message_start":
                message = as_object(event.get("message"))
                self._opened, self.id = True, as_string(message.get("id"))
                self._record_usage(message.get("usage"))
            case "message_delta":
                self._record_usage(event.get("usage"))
                self.resumable &= as_object(event.get("delta")).get("stop_reason") != "refusal"
            case "message_stop":
                self.ended = True
                return "end"
            case "ping":
                return "ping"
        return "structure"

    def _index(self, event: Json) -> int:
        return index if isinstance(index := event.get("index"), int) else self._last_index

    def _follow_block_start(self, event: Json) -> EventKind:
        self._last_index += 1
        self._last_index = self._index(event)
        content = as_object(event.get("content_block"))
        block = _Block(as_string(content.get("type")), signed=bool(content.get("signature")))
        self._open_blocks[self._last_index] = block
        self._has_calls |= block.kind == "call"
        kind = self._record_output(block.kind, as_string(content.get(block.type)))
        return "structure" if kind in ("reasoning", "text") else kind

    def _follow_delta(self, event: Json) -> EventKind:
        delta = as_object(event.get("delta"))
        if (delta_type := delta.get("type")) == "text_delta":
            return self._record_output("text", as_string(delta.get("text")))
        if delta_type == "thinking_delta":
            return self._record_output("reasoning", as_string(delta.get("thinking")))
        block = self._open_blocks.get(self._index(event))
        if delta_type == "signature_delta":
            if block:
                block.signed = True
            return "structure"
        return self._record_output("call" if block and block.kind == "call" else "other_output")

    def _write_start(self, model: str) -> None:
        message: Json = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage_json() | {"output_tokens": 0},
        }
        self._emit({"type": "message_start", "message": message})

    def _write_text(self, channel: Channel, text: str) -> None:
        if channel == "refusal":  # this API has no block for one: it is text, with a stop reason of its own
            self._refused, self.resumable = True, False
        name = "thinking" if channel == "reasoning" else "text"
        block = self._open_blocks.get(self._last_index)
        if block is None or block.type != name:
            self._start_block({"type": name, name: ""} | ({"signature": ""} if name == "thinking" else {}))
        self._write_delta(self._last_index, {"type": f"{name}_delta", name: text})

    def _write_call(self, call_id: str, name: str) -> None:
        self._start_block({"type": "tool_use", "id": call_id, "name": name, "input": {}})

    def _write_arguments(self, arguments: str) -> None:
        self._write_delta(self._last_index, {"type": "input_json_delta", "partial_json": arguments})

    def _write_end(self, finish_reason: str) -> None:
        self._stop_blocks()
        reason, sequence = self._stop_reason(finish_reason)
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        self._emit({"type": "message_delta", "delta": delta, "usage": self._usage_json()})
        self._emit({"type": "message_stop"})

    def _write_delta(self, index: int, delta: Json) -> None:
        self._emit({"type": "content_block_delta", "index": index, "delta": delta})

    def _start_block(self, content: Json) -> None:
        self._stop_blocks()
        self._emit({"type": "content_block_start", "index": self._last_index + 1, "content_block": content})

    def _stop_blocks(self) -> None:
        for index, block in list(self._open_blocks.items()):
            if block.type == "thinking" and not block.signed:
                # Some clients drop a thinking block that has no signature. No engine checks its value.
                self._write_delta(index, {"type": "signature_delta", "signature": new_id("sig")})
            self._emit({"type": "content_block_stop", "index": index})

    def _stop_reason(self, finish_reason: str) -> tuple[str, str | None]:
        if finish_reason == "length":
            return "max_tokens", None
        if finish_reason == "content_filter" or self._refused:
            return "refusal", None
        if self._has_calls:
            return "tool_use", None
        # Chat does not say which stop string matched, but vLLM and SGLang each add a field that does.
        matched = as_string(self._last_choice.get("stop_reason") or self._last_choice.get("matched_stop"))
        sequences = self._request.get("stop_sequences")
        if isinstance(sequences, list) and matched and matched in sequences:
            return "stop_sequence", matched
        return "end_turn", None

    def _usage_json(self) -> Json:
        """Every count is given, because a client keeps the value from `message_start` for any left out."""
        inputs, outputs = self.usage
        cached = min(self.cached_tokens, inputs)
        usage: Json = {
            "input_tokens": inputs - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": outputs,
        }
        if thinking := reasoning_tokens(self._usage):
            usage["output_tokens_details"] = {"thinking_tokens": thinking}
        return usage


def _text_field(delta: Json) -> str:
    return "thinking" if delta.get("type") == "thinking_delta" else "text"
