"""The default tokenizer for the model's output, in which a whole word is one token.

A word is too long for an id. So the id leaves out who wrote it and the question's digest, and only an
engine that has the prompt can spell it again.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from fabric.testing import _text, _tokenizer
from fabric.testing._model import (
    THOUGHT,
    Markup,
    Section,
    SectionKind,
    Token,
    markup_of,
    overlap,
    subwords,
    words_of,
)
from fabric.testing._template import END_CALL, END_THINK, THINK

# A word's id, from the top: 1; 16 bits of the answer's mark; the section's kind (2 bits); whether the
# section's head and its tail go with this word (2 bits); the low bits of the word's number.
_NUMBER_BITS = 11
_NUMBER = (1 << _NUMBER_BITS) - 1
_CLOSES, _OPENS = 1 << _NUMBER_BITS, 2 << _NUMBER_BITS
_KIND_SHIFT, _SAMPLE_SHIFT = _NUMBER_BITS + 2, _NUMBER_BITS + 4


def word_count(section: Section) -> int:
    return len(section.numbers) or sum(1 for _ in word_tokens(section, ""))


def word_tokens(section: Section, stem: str) -> Iterator[Token]:
    """One token for each word. Markup goes with the first word and the last, and so costs nothing."""
    markup, field, numbers = section.markup, section.field, section.numbers
    if not numbers:
        yield from subwords(field, markup.opening + markup.closing)
        return
    base = _tokenizer.FIRST_WORD_ID | int(stem[-5:-1], 16) << _SAMPLE_SHIFT | section.kind << _KIND_SHIFT
    first, last = numbers[0], numbers[-1]
    for number in numbers:
        if first < number < last:
            yield field, f"{stem}{number}", base | number & _NUMBER
            continue
        text, token = f"{stem}{number}", base | number & _NUMBER
        if number == first:
            text, token = markup.opening + next(words_of(section, stem)), token | _OPENS * bool(markup.head)
        if number == last:
            text, token = text + markup.closing, token | _CLOSES * bool(markup.tail)
        yield field, text, token


def spell(turn: str, ids: Sequence[int], question: str, tools: Sequence[str]) -> str:
    """Appends the text of output ids to a turn. Word ids need the question and the tools for that."""
    for top, group in itertools.groupby(ids, lambda token: token >> _NUMBER_BITS):
        flags = top << _NUMBER_BITS
        if flags < _tokenizer.FIRST_WORD_ID:
            turn += _tokenizer.decode(group)
            continue
        kind = SectionKind(flags >> _KIND_SHIFT & 3)
        if kind != SectionKind.REASONING and turn.startswith(THINK) and END_THINK not in turn:
            turn += THOUGHT.tail
        markup = markup_of(kind, tools[turn.count(END_CALL) % len(tools)] if tools else "")
        stem = _text.stem(_text.ANY_ENGINE, f"{_text.digest(question)}{flags >> _SAMPLE_SHIFT & 0xFFFF:04x}")
        recent = re.findall(r"\.[0-9a-f]{8}\.(\d+)", turn.rpartition(END_THINK)[2][-1000:])
        number, words = int(recent[-1]) if recent else 0, []
        for token in group:
            number += (token - number) & _NUMBER
            words.append(f"{stem}{number}")
        head = markup.head[overlap(turn, markup.head) :] if flags & _OPENS else ""
        turn += head + "".join(words) + (markup.tail if flags & _CLOSES else "")
    return turn


def encode(text: str) -> list[int]:
    """The ids that the model would have given for this start of a turn. Other text has subword ids."""
    mark, ids, rest = _text.last_mark(text), list[int](), text
    for kind in (SectionKind.REASONING, SectionKind.JSON, SectionKind.TEXT):
        markup = markup_of(kind)
        if mark and rest.startswith(markup.head):
            rest = rest.removeprefix(markup.head)
            words, closed, rest = rest.partition(markup.tail) if markup.tail else (rest, "", "")
            try:
                count = _text.read(words).tokens
            except ValueError:
                return _tokenizer.encode(text)
            written = markup if closed else Markup(markup.tag, markup.opening)
            section = Section(kind, "content", written, range(count))
            ids += (token for _, _, token in word_tokens(section, _text.stem(_text.ANY_ENGINE, mark)))
    return ids or _tokenizer.encode(text)
