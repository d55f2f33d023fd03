"""Events for an engine to send."""

import json

DONE = b"data: [DONE]\n\n"


def event(*choices, **fields):
    body = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": choices, **fields}
    return b"data: %s\n\n" % json.dumps(body, ensure_ascii=False).encode()


def choice(finish=None, index=0, **delta):
    return {"index": index, "delta": delta, "finish_reason": finish}


def say(text, finish=None, **fields):
    return event(choice(finish, content=text), **fields)


def call(index, arguments, **opening):
    function = {"arguments": arguments} | ({"name": opening.pop("name")} if opening else {})
    return event(choice(tool_calls=[{"index": index, "function": function, **opening}]))
