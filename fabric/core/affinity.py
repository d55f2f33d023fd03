"""Prefix affinity: hashes of a prompt's prefixes tell the dispatcher whose cache holds how much of it."""

import contextlib
import hashlib
import zlib

import msgspec

from fabric.jobs import JobOptions, Request
from fabric.protocol import routes

_BLOCK = 1024  # a shorter prefix saves less than looking for it costs
_LAST_ENDS = 8  # a turn adds a reply, a question and perhaps some tool results
_ROUTES = {routes.CHAT, routes.COMPLETIONS, routes.MESSAGES, routes.RESPONSES}
# Each item of a list costs an object, however small it is. Its commas bound their number before decoding.
_MAX_COMMAS = 50_000
_MAX_MESSAGES = 2000


class _Prompt(msgspec.Struct):
    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()


class _Conversation(msgspec.Struct):
    """The usual kind of `_Prompt`, which one pass over the body can cut into messages."""

    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    messages: list[msgspec.Raw] = []
    input: list[msgspec.Raw] = []


_decode_prompt = msgspec.json.Decoder(_Prompt).decode
_decode_conversation = msgspec.json.Decoder(_Conversation).decode


def prefix_hashes(request: Request, model: str, options: JobOptions) -> tuple[str, ...]:
    """Hashes of ever longer prefixes: at each doubling of length, and at the last few messages' ends."""
    if options.session:
        session = msgspec.json.encode([model, options.tenant, options.session])
        return (hashlib.blake2b(session, digest_size=8).hexdigest(),)
    if len(request.body) < _BLOCK or request.route not in _ROUTES:
        return ()
    try:
        parts = _parts(request.body)
    except (ValueError, RecursionError):  # the engine will say what is wrong with it
        return ()
    hashes, digest, length, doubling = [], zlib.crc32(model.encode()), 0, _BLOCK
    for from_end, part in enumerate(parts, -len(parts)):
        while length + len(part) > doubling:
            digest, part = zlib.crc32(part[: doubling - length], digest), part[doubling - length :]
            length, doubling = doubling, doubling * 2
            hashes.append(f"{digest:x}.{length:x}")
        digest, length = zlib.crc32(part, digest), length + len(part)
        if length >= _BLOCK and from_end >= -_LAST_ENDS:
            hashes.append(f"{digest:x}.{length:x}")
    return tuple(dict.fromkeys(hashes))


def _parts(body: bytes) -> list[memoryview]:
    """The prompt, cut where the next turn's prompt is likely to go on from it."""
    if len(body) <= 2 * _MAX_COMMAS or body.count(b",") <= _MAX_COMMAS:
        with contextlib.suppress(msgspec.ValidationError):  # `input` may be a string
            chat = _decode_conversation(body)
            if 0 < len(messages := chat.messages or chat.input) <= _MAX_MESSAGES:
                return [memoryview(part) for part in (chat.system, chat.instructions, *messages) if part]
    prompt = _decode_prompt(body)
    preamble = [memoryview(part) for part in (prompt.system, prompt.instructions) if part]
    return [*preamble, *_blocks(memoryview(prompt.prompt or prompt.messages or prompt.input))]


def _blocks(text: memoryview) -> list[memoryview]:
    """Plain text, cut at its last few multiples of the block size. A longer text has the same cuts."""
    ends = range(_BLOCK, len(text) + 1, _BLOCK)[-_LAST_ENDS:]
    return [text[start:end] for start, end in zip((0, *ends), ends, strict=False)]
