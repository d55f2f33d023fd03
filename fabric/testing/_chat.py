"""/v1/chat/completions and /v1/completions."""

import itertools
from collections.abc import Iterator
from typing import Any

from fabric.testing import _dialects
from fabric.testing._completion import Completion, Decoded, random_id
from fabric.testing._model import CallSlot, Field
from fabric.testing._replies import CREATED, DONE, GeneratedReply, encode, event
from fabric.testing._types import Settings


class ChatReply(GeneratedReply):
    def __init__(self, engine: Settings, body: dict[str, Any], *, chat: bool, probe: bool) -> None:
        super().__init__(body, Completion(engine, body, chat=chat, probe=probe))
        self._engine, self._chat = engine, chat
        self._hides_reasoning = engine.kind == "vllm" and body.get("include_reasoning") is False
        self._with_ids = engine.kind == "vllm" and bool(body.get("return_token_ids"))
        self._with_prompt_ids = self._with_ids
        self._with_ids &= not self._hides_reasoning
        options = body.get("stream_options") or {}
        self._with_usage = bool(options.get("include_usage"))
        self._running_usage = self._with_usage and bool(options.get("continuous_usage_stats"))
        self._running_usage &= engine.kind in ("vllm", "sglang", "fastdeploy")
        self._envelope: dict[str, Any] = {
            "id": random_id("chatcmpl-" if chat else "cmpl-"),
            "object": "chat.completion" + ".chunk" * self._streamed if chat else "text_completion",
            "created": CREATED,
            "model": body.get("model"),
        }
        self.pieces = self._events() if self._streamed else itertools.repeat(b"")

    def _first_events(self) -> bytes:
        numbers = range(len(self._completion.choices))
        ids = {"prompt_token_ids": self._completion.prompt_ids()} if self._with_prompt_ids else {}
        if self._chat:
            role = {"role": "assistant", "content": ""}
            return b"".join(self._chunk(self._choice(number, role), **ids) for number in numbers)
        return b"".join(self._chunk(self._choice(number, {}) | ids) for number in numbers if ids)

    def _events(self) -> Iterator[bytes]:
        streams = list(itertools.starmap(self._choice_events, enumerate(self._completion.choices)))
        steps = (
            streams[0] if len(streams) == 1 else map(b"".join, itertools.zip_longest(*streams, fillvalue=b""))
        )
        yield self.opening() + next(steps)
        yield from steps

    def _choice_events(self, number: int, choice: Decoded) -> Iterator[bytes]:
        with_ids, current = self._with_ids, None
        before = between = after = b""
        for written, (field, text, token) in enumerate(choice.tokens, 1):
            if field is current and text and before:
                # Encoding a whole event for each token would cost more than all else that the engine does.
                if with_ids:
                    yield b"%s%s%s%d%s" % (before, encode(text), between, token, after)
                else:
                    yield b"%s%s%s" % (before, encode(text), after)
                continue
            opens = field is not None and field is not current
            yield self._token_event(number, field, text, token, written, opens=opens)
            if opens:
                current = field
                template = b"" if self._running_usage else self._token_event(number, field, "\0", -1, 0)
                before, _, after = template.rpartition(rb'"\u0000"')
                if with_ids:
                    between, _, after = after.rpartition(b"-1")

    def _token_event(
        self, number: int, field: Field, text: str, token: int, written: int, *, opens: bool = False
    ) -> bytes:
        delta: dict[str, Any] = {}
        if isinstance(field, CallSlot) and (opens or text):
            call = self._call(number, field, text) if opens else {"function": {"arguments": text}}
            delta = {"tool_calls": [{"index": field.number, **call}]}
        elif text and (name := self._name_of(field)):
            delta = {name: text}
        if not (delta or self._with_ids):
            return b""
        choice = self._choice(number, delta) | ({"token_ids": [token]} if self._with_ids else {})
        return self._chunk(choice, **({"usage": self._usage(written)} if self._running_usage else {}))

    def _name_of(self, field: Field) -> str | None:
        if field == "reasoning":
            return None if self._hides_reasoning else _dialects.reasoning_field(self._engine)
        return "content" if field == "content" else None

    def _call(self, number: int, slot: CallSlot, arguments: str) -> dict[str, Any]:
        return {
            "id": f"call_{self._envelope['id'][-16:]}{number}{slot.number or ''}",
            "type": "function",
            "function": {"name": slot.name, "arguments": arguments},
        }

    def _chunk(self, choice: dict[str, object], **more: object) -> bytes:
        return event({**self._envelope, "choices": [choice], **more})

    def _choice(self, number: int, said: dict[str, Any], ended: Decoded | None = None) -> dict[str, object]:
        key = "delta" if self._streamed else "message"
        fields = {key: said} if self._chat else {"text": said.get("content") or ""}
        choice = {"index": number, **fields, "logprobs": None, "finish_reason": ended and ended.finish_reason}
        if ended and ended.stop_string and (name := _dialects.stop_field(self._engine)):
            return choice | {name: ended.stop_string}
        return choice

    def _unary_choice(self, number: int, choice: Decoded) -> dict[str, object]:
        message: dict[str, Any] = {"role": "assistant", "content": None}
        tokens = list(choice.tokens)
        for field, group in itertools.groupby(tokens, lambda token: token[0]):
            text = "".join(token[1] for token in group)
            if isinstance(field, CallSlot):
                message.setdefault("tool_calls", []).append(self._call(number, field, text))
            elif name := self._name_of(field):
                message[name] = (message.get(name) or "") + text
        if self._engine.kind == "llama.cpp" and self._completion.prefix:  # it echoes, though not in streams
            message["content"] = self._completion.prefix + (message["content"] or "")
        ids = {"token_ids": [token[2] for token in tokens]} if self._with_ids else {}
        if ids and not self._chat:
            ids["prompt_token_ids"] = self._completion.prompt_ids()
        return self._choice(number, message, choice) | ids

    def _usage(self, written: int) -> dict[str, object]:
        asked = self.prompt_tokens
        return {"prompt_tokens": asked, "completion_tokens": written, "total_tokens": asked + written}

    def progress(self, cached: int, share_done: float) -> bytes:
        """In llama.cpp's shape."""
        processed = cached + int((self.prompt_tokens - cached) * share_done)
        progress = {"total": self.prompt_tokens, "cache": cached, "processed": processed}
        return self.opening() + self._chunk(self._choice(0, {"content": None}), prompt_progress=progress)

    def ending(self, cached: int) -> bytes:
        completion = self._completion
        usage = self._usage(completion.completion_tokens) | {
            "prompt_tokens_details": {"cached_tokens": cached}
        }
        if not self._streamed:
            choices = list(itertools.starmap(self._unary_choice, enumerate(completion.choices)))
            ids = (
                {"prompt_token_ids": completion.prompt_ids()} if self._with_prompt_ids and self._chat else {}
            )
            return encode({**self._envelope, "choices": choices, "usage": usage, **ids, **self.extra})
        events = [self._chunk(self._choice(n, {}, choice)) for n, choice in enumerate(completion.choices)]
        if self._with_usage:
            events.append(event({**self._envelope, "choices": [], "usage": usage}))
        return b"".join([self.opening(), *events, DONE])
