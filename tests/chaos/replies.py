"""Reads each API's events as strictly as a client could. It uses none of the fabric's own parsing."""

import json
from dataclasses import dataclass, field

from fabric.protocol.routes import CHAT, MESSAGES, RESPONSES

LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop")


class Broken(Exception):
    pass


def expect(holds, complaint):
    if not holds:
        raise Broken(complaint)


@dataclass
class Folded:
    """An answer, or as much of it as came."""

    blocks: list[list[str]] = field(default_factory=list)
    """Each is a kind (`reasoning`, `text` or `call`) and its text. A call's text is its arguments."""
    call_ids: list[str] = field(default_factory=list)
    finished: bool = False
    output_tokens: int | None = None

    def texts(self, kind):
        return [text for each, text in self.blocks if each == kind]

    def start(self, kind, text="", call_id=None):
        self.blocks.append([kind, text])
        self.call_ids += [call_id] if kind == "call" else []

    def append(self, kind, text):
        expect(self.blocks and self.blocks[-1][0] == kind, f"it has {kind} outside a block of that kind")
        self.blocks[-1][1] += text


def fold(route, events, streamed):
    return {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[route](events, streamed)


def _chat(events, streamed):
    folded, roles, reasoning_fields = Folded(), 0, set()
    expect(len({event["id"] for event in events}) <= 1, "it has more than one response id")
    for event in events:
        expect(not event.get("prompt_token_ids"), "it has prompt token ids that it did not ask for")
        folded.output_tokens = (event.get("usage") or {}).get("completion_tokens")
        for choice in event["choices"]:
            expect(not folded.finished, "it goes on after its finish reason")
            expect(not choice.get("token_ids"), "it has token ids that it did not ask for")
            part, folded.finished = choice["delta" if streamed else "message"], bool(choice["finish_reason"])
            roles += "role" in part
            for name, kind in (
                ("reasoning", "reasoning"),
                ("reasoning_content", "reasoning"),
                ("content", "text"),
            ):
                if part.get(name):
                    reasoning_fields |= {name} - {"content"}
                    if not folded.blocks or folded.blocks[-1][0] != kind:
                        folded.start(kind)
                    folded.append(kind, part[name])
            for call in part.get("tool_calls") or ():
                if call.get("id"):
                    folded.start("call", call_id=call["id"])
                expect(not streamed or call["index"] == len(folded.call_ids) - 1, "a call has a wrong index")
                folded.append("call", call["function"].get("arguments") or "")
    expect(roles == 1 or not (roles or folded.blocks), f"it has {roles} roles")
    expect(len(reasoning_fields) <= 1, "its reasoning changes its field's name")
    return folded


_ITEM_KINDS = {"reasoning": "reasoning", "message": "text", "function_call": "call"}
_DELTA_KINDS = {
    "response.reasoning_text.delta": "reasoning",
    "response.output_text.delta": "text",
    "response.function_call_arguments.delta": "call",
}


def _item_text(item):
    return item.get("arguments") or "".join(part["text"] for part in item.get("content") or ())


def _whole_response(response):
    folded = Folded(finished=True, output_tokens=response["usage"]["output_tokens"])
    for item in response["output"]:
        folded.start(_ITEM_KINDS[item["type"]], _item_text(item), item.get("call_id"))
    return folded


def _responses(events, streamed):
    if not streamed:
        return _whole_response(events[0]) if events else Folded()
    folded, item_ids, open_item = Folded(), [], None
    for number, event in enumerate(events):
        kind = event["type"]
        expect(event["sequence_number"] == number, f"event {number} is numbered {event['sequence_number']}")
        expect(not folded.finished, "it goes on after its last event")
        expect((kind == "response.created") == (number == 0), f"event {number} is {kind}")
        if "response" in event:
            expect(event["response"]["id"] == events[0]["response"]["id"], "it has two response ids")
        if kind == "response.output_item.added":
            expect(open_item is None, "an item starts inside another")
            item = event["item"]
            item_ids.append(open_item := item["id"])
            folded.start(_ITEM_KINDS[item["type"]], _item_text(item), item.get("call_id"))
        if "output_index" in event:
            place = event["output_index"], event.get("item_id") or event["item"]["id"]
            expect(place == (len(item_ids) - 1, open_item), f"{kind} is not for the open item")
        if kind in _DELTA_KINDS:
            folded.append(_DELTA_KINDS[kind], event["delta"])
        elif kind.endswith(".done"):
            whole = event.get("part") or event.get("item") or event
            expect((whole.get("text") or _item_text(whole)) == folded.blocks[-1][1], f"{kind} has other text")
            open_item = None if kind == "response.output_item.done" else open_item
        elif kind in LAST_EVENTS:
            final = _whole_response(event["response"])
            expect(open_item is None, "it ends inside an item")
            expect([item["id"] for item in event["response"]["output"]] == item_ids, "its items change ids")
            expect(
                (final.blocks, final.call_ids) == (folded.blocks, folded.call_ids), f"{kind} has other output"
            )
            folded = final
    return folded


_BLOCK_KINDS = {"thinking": "reasoning", "text": "text", "tool_use": "call"}
_DELTA_FIELDS = {"thinking": "reasoning", "text": "text", "partial_json": "call"}


def _whole_message(message):
    folded = Folded(finished=bool(message["stop_reason"]), output_tokens=message["usage"]["output_tokens"])
    for block in message["content"]:
        text = json.dumps(block["input"]) if "input" in block else block[block["type"]]
        folded.start(_BLOCK_KINDS[block["type"]], text, block.get("id"))
    return folded


def _messages(events, streamed):
    if not streamed:
        return _whole_message(events[0]) if events else Folded()
    folded, is_open = Folded(), False
    for number, event in enumerate(events):
        kind = event["type"]
        expect(not folded.finished, "it goes on after its last event")
        expect((kind == "message_start") == (number == 0), f"event {number} is {kind}")
        expect(is_open == (kind in ("content_block_delta", "content_block_stop")), f"{kind} is out of place")
        is_open = kind in ("content_block_start", "content_block_delta")
        if kind == "content_block_start":
            block = event["content_block"]
            folded.start(_BLOCK_KINDS[block["type"]], block.get(block["type"], ""), block.get("id"))
        elif kind == "content_block_delta":
            for name in _DELTA_FIELDS.keys() & event["delta"].keys():
                folded.append(_DELTA_FIELDS[name], event["delta"][name])
        elif kind == "message_delta":
            expect(
                folded.output_tokens is None and event["delta"]["stop_reason"], "it has no one stop reason"
            )
            folded.output_tokens = event["usage"]["output_tokens"]
        expect(
            event.get("index", len(folded.blocks) - 1) == len(folded.blocks) - 1, "a block has a wrong index"
        )
        folded.finished = kind == "message_stop" and folded.output_tokens is not None
    return folded
