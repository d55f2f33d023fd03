"""Marks a prompt, so that the dispatcher can tell which worker has seen how much of it."""

import hashlib
import zlib

import msgspec

from fabric.jobs import JobOptions, Request
from fabric.protocol import routes

_BLOCK = 1024  # a shorter prefix saves less than looking for it costs
_LAST_ENDS = 8  # a turn adds a reply, a question and perhaps some tool results
_ROUTES = {routes.CHAT, routes.COMPLETIONS, routes.MESSAGES, routes.RESPONSES}


class _Prompt(msgspec.Struct):
    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    messages: list[msgspec.Raw] = []
    input: list[msgspec.Raw] | str = []
    prompt: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(_Prompt).decode


def marks(request: Request, model: str, options: JobOptions) -> tuple[str, ...]:
    """Hashes of ever longer prefixes: at each doubling of length, and at the last few messages' ends."""
    if options.session:
        session = msgspec.json.encode([model, options.tenant, options.session])
        return (hashlib.blake2b(session, digest_size=8).hexdigest(),)
    if len(request.body) < _BLOCK or request.route not in _ROUTES:
        return ()
    try:
        parts = _parts(_decode(request.body))
    except (ValueError, RecursionError):  # the engine will say what is wrong with it
        return ()
    found, digest, length, doubling = [], zlib.crc32(model.encode()), 0, _BLOCK
    for left, part in enumerate(parts, -len(parts)):
        while length + len(part) > doubling:
            digest, part = zlib.crc32(part[: doubling - length], digest), part[doubling - length :]
            length, doubling = doubling, doubling * 2
            found.append(f"{digest:x}.{length:x}")
        digest, length = zlib.crc32(part, digest), length + len(part)
        if length >= _BLOCK and left >= -_LAST_ENDS:
            found.append(f"{digest:x}.{length:x}")
    return tuple(dict.fromkeys(found))


def _parts(prompt: _Prompt) -> list[memoryview]:
    """Messages; or, for plain text, whole blocks, since the next prompt will not end where this does."""
    if isinstance(prompt.input, list) and not prompt.prompt:
        return [
            memoryview(p) for p in (prompt.system, prompt.instructions, *prompt.messages, *prompt.input) if p
        ]
    text = memoryview(prompt.input.encode() if isinstance(prompt.input, str) else prompt.prompt)
    return [text[start : start + _BLOCK] for start in range(0, len(text) - _BLOCK + 1, _BLOCK)]
