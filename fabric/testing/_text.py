"""Text that shows what happened to it on the way.

A word reads ` a.3fa9c2d1.17`: engine `a` wrote it, as word 17 of answer `3fa9c2d1`. The first half
of that mark comes from the prompt and the second from the sampling. Greedy and seeded words are
signed `any`, since a replay on another engine must give the same text. By default a word is a token.
"""

import functools
import itertools
import re
import zlib
from typing import NamedTuple

ANY_ENGINE = "any"
_WORD = re.compile(r" ([\w-]+)\.([0-9a-f]{8})\.(\d+)")
_HALF_WORD = re.compile(r" ([\w-]*)(?:\.([0-9a-f]{0,8})\.?\d*)?")
_LOOKBACK = 1000  # characters: more than the markup that can follow a word


def digest(text: str) -> str:
    return f"{zlib.crc32(text.encode()) & 0xFFFF:04x}"


def stem(writer: str, mark: str) -> str:
    """A word, less its number."""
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


def read(text: str, *, reasoning: str = "") -> Reading:
    """Checks a simulated answer. Raises ValueError at a token that is missing, repeated or foreign.

    With `reasoning`, both must be of one answer, and the result covers both.
    """
    writers: list[str] = []
    mark = ""
    for part in (reasoning, text):
        due = position = 0
        while position < len(part):
            if not (word := _WORD.match(part, position)):
                raise ValueError(f"token {due} is not a token: {part[position : position + 40]!r}")
            mark = mark or word[2]
            if word[2] != mark:
                raise ValueError(f"token {due} is spliced in from answer {word[2]}, after {mark}")
            if int(word[3]) != due:
                raise ValueError(f"token {word[3]} stands where token {due} is due")
            writers.append(word[1])
            due, position = due + 1, word.end()
    return Reading(len(writers), tuple(name for name, _ in itertools.groupby(writers)), mark)


def last_mark(text: str) -> str:
    """The mark of the answer that the text ends in, or nothing."""
    words = _WORD.findall(text[-_LOOKBACK:])
    return words[-1][1] if words else ""


def count(text: str, mark: str) -> tuple[int, str]:
    """How many whole words of an answer the text holds, and the start of the next, if it is cut there.

    Raises ValueError if they are out of order.
    """
    numbers = re.findall(rf"\.{mark}\.(\d+)", text) if mark else []
    before, space, last = text.rpartition(" ")
    half = space + last
    if word := _WORD.fullmatch(half):
        due = str(len(numbers) - 1)
        if word[3] != due and due.startswith(word[3]):
            numbers.pop()
        else:
            half = ""
    elif not (_HALF_WORD.fullmatch(half) and (numbers or not before or before[-1] in '"\n')):
        half = ""  # ordinary words, such as those of a caller's own prefill
    if numbers != _numerals(len(numbers).bit_length())[: len(numbers)]:
        place = next(place for place, number in enumerate(numbers) if number != str(place))
        raise ValueError(f"token {numbers[place]} stands where token {place} is due")
    return len(numbers), half


@functools.cache
def _numerals(bits: int) -> list[str]:
    return list(map(str, range(1 << bits)))


def mark_begun(half_word: str) -> str:
    """As much of its mark as half a word shows."""
    found = _HALF_WORD.fullmatch(half_word)
    return (found[2] or "") if found else ""


def completed(half_word: str, word: str) -> str:
    """The word, signed by whichever engine wrote its first half."""
    if word.startswith(half_word):
        return word
    return half_word.partition(".")[0] + word[word.index(".") :]


def split_prompt(prompt: str) -> tuple[str, str]:
    """A text completion's own prompt, and the unfinished answer that follows it."""
    start = len(prompt)
    last = max(prompt.rfind(" "), 0)
    if half := _HALF_WORD.fullmatch(prompt, last):
        before = _WORD.fullmatch(prompt, max(prompt.rfind(" ", 0, last), 0), last)
        if word := _WORD.fullmatch(prompt, last) or before:
            start = prompt.rfind(" ", 0, prompt.index(f".{word[2]}."))
        elif half[2] and digest(prompt[:last]).startswith(half[2][:4]):
            start = last
    return prompt[:start], prompt[start:]
