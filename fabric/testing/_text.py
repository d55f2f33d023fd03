"""Text that shows what happened to it on the way.

A token reads ` a.3fa9c2d1.17`: engine `a` wrote it, as token 17 of answer `3fa9c2d1`. The first half
of that mark comes from the prompt and the second from the sampling. Greedy and seeded tokens are
signed `any`, since a replay on another engine must give the same text.
"""

import itertools
import re
import zlib
from typing import NamedTuple

ANY_ENGINE = "any"
_TOKEN = re.compile(r" ([\w-]+)\.([0-9a-f]{8})\.(\d+)")


def digest(text: str) -> str:
    return f"{zlib.crc32(text.encode()) & 0xFFFF:04x}"


def stem(writer: str, mark: str) -> str:
    """A token, less its number."""
    return f" {writer}.{mark}."


class Reading(NamedTuple):
    """An unbroken answer."""

    tokens: int
    engines: tuple[str, ...]
    """Who wrote it, in order: one name for each stretch."""
    mark: str

    def answers(self, prompt: str) -> bool:
        """Whether it was begun for this prompt (in a chat, the last user message)."""
        return self.mark.startswith(digest(prompt))


def read(text: str) -> Reading:
    """Checks a simulated answer. Raises ValueError at a token that is missing, repeated or foreign."""
    writers: list[str] = []
    mark, position = "", 0
    while position < len(text):
        due = len(writers)
        if not (token := _TOKEN.match(text, position)):
            raise ValueError(f"token {due} is not a token: {text[position : position + 40]!r}")
        mark = mark or token[2]
        if token[2] != mark:
            raise ValueError(f"token {due} is spliced in from answer {token[2]}, after {mark}")
        if int(token[3]) != due:
            raise ValueError(f"token {token[3]} stands where token {due} is due")
        writers.append(token[1])
        position = token.end()
    return Reading(len(writers), tuple(name for name, _ in itertools.groupby(writers)), mark)


def unfinished(prompt: str) -> Reading | None:
    """The answer that a prompt ends in, if it does. Raises ValueError if that answer is broken."""
    if not (last := _TOKEN.fullmatch(prompt, max(prompt.rfind(" "), 0))):
        return None
    first = next(token for token in _TOKEN.finditer(prompt) if token[2] == last[2])
    return read(prompt[first.start() :])
