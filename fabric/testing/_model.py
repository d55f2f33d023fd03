"""The model and its output parsers: given the assistant's turn so far, the tokens that complete it.

A turn is a series of sections: reasoning, then text or JSON, then tool calls. Each is a run of words
(see `_text`) inside some markup. The reasoning's words are numbered from 0, and so are all the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from fabric.testing import _text, _tokenizer
from fabric.testing._template import CALL, END_CALL, END_THINK, THINK
from fabric.testing._types import ErrorStatus


class CallSlot(NamedTuple):
    """The tool call that a token belongs to. `number` counts from the start of this reply."""

    number: int
    name: str


Field = Literal["reasoning", "content"] | CallSlot | None
"""Where a parser puts a token's text. None is for a token that it swallows."""
Token = tuple[Field, str, int]
"""The field, the text that it gains, and the token's id."""


class SectionKind(IntEnum):
    REASONING = 0
    TEXT = 1
    JSON = 2
    CALL = 3


class Markup(NamedTuple):
    """What surrounds a section's words. A parser swallows `tag` and `end_tag`."""

    tag: str = ""
    opening: str = ""
    closing: str = ""
    end_tag: str = ""

    @property
    def head(self) -> str:
        return self.tag + self.opening

    @property
    def tail(self) -> str:
        return self.closing + self.end_tag

    def after(self, written: str) -> "Markup":
        """What is left of the markup once a section has got as far as `written`."""
        if self.head.startswith(written):
            opening = self.opening[max(len(written) - len(self.tag), 0) :]
            return self._replace(tag=self.tag[len(written) :], opening=opening)
        closed = overlap(written, self.tail)
        return Markup("", "", self.closing[closed:], self.end_tag[max(closed - len(self.closing), 0) :])


JSON_OBJECT = Markup("", '{"text":"', '"}')
THOUGHT = Markup(tag=f"{THINK}\n", end_tag=f"\n{END_THINK}\n\n")


def markup_of(kind: SectionKind, tool: str = "") -> Markup:
    if kind == SectionKind.CALL:
        return JSON_OBJECT._replace(
            tag=f'{CALL}\n{{"name": "{tool}", "arguments": ', end_tag=f"}}\n{END_CALL}"
        )
    return {SectionKind.REASONING: THOUGHT, SectionKind.JSON: JSON_OBJECT}.get(kind, Markup())


class Section(NamedTuple):
    """What is still to be written of one section."""

    kind: SectionKind
    field: Field
    markup: Markup
    numbers: range
    half_word: str = ""
    """The start of its first word, if the turn was cut there."""


class OpenTurn:
    """How far the assistant's turn has got. Raises ErrorStatus if its words are out of order."""

    def __init__(self, text: str) -> None:
        self.empty = not text
        self.thought_closed = END_THINK in text
        self.thinking = text.startswith(THINK) and not self.thought_closed
        thought, _, said = (
            text.partition(END_THINK) if self.thinking or self.thought_closed else ("", "", text)
        )
        self.newlines_due = "\n\n"[len(said) :] if self.thought_closed and not said.strip("\n") else ""
        content, *self.calls = said.lstrip("\n").split(CALL)
        self.is_json = bool(content) and JSON_OBJECT.head.startswith(content[: len(JSON_OBJECT.head)])
        self.written = thought if self.thinking else CALL + self.calls[-1] if self.calls else content
        """The section that it ends in."""
        self.mark = _text.last_mark(text)
        try:
            self.thoughts, half_thought = _text.count(thought, self.mark)
            self.words, half_word = _text.count(said.lstrip("\n"), self.mark)
        except ValueError as error:
            raise ErrorStatus(f"the partial answer is broken: {error}") from None
        self.half_word = half_thought if self.thinking else half_word


@dataclass(frozen=True, kw_only=True)
class Outline:
    """The whole turn as the model means to write it, and how this engine constrains and parses it."""

    thoughts: int
    words: int
    """How many words follow the reasoning."""
    tools: Sequence[str]
    """The tools to call, in order."""
    preamble: int
    """How many of `words` are text before the first call."""
    schema: bool
    """Whether a grammar forces JSON."""
    grammar_restarts: bool
    parses_open_call: bool
    content_field: Field

    def rest_of(self, turn: OpenTurn) -> list[Section]:
        sections = []
        if turn.thinking or (turn.empty and self.thoughts):
            numbers = range(turn.thoughts, self.thoughts)
            sections.append(_continued(SectionKind.REASONING, "reasoning", THOUGHT, numbers, turn))
        elif turn.newlines_due:
            sections.append(Section(SectionKind.REASONING, None, Markup(end_tag=turn.newlines_due), range(0)))
        first = turn.words
        begun = None if turn.thinking or not turn.written else turn
        for place, end in enumerate(self._ends()):
            if place < min(len(turn.calls), len(self.tools)):
                continue
            calls = sum(isinstance(section.field, CallSlot) for section in sections)
            numbers = range(first, end)
            section = self._call(place - 1, calls, numbers, begun) if place else self._content(numbers, begun)
            if section.numbers or (begun and section.markup != Markup()):
                sections.append(section)
            first, begun = first + len(section.numbers), None
        return sections

    def _ends(self) -> list[int]:
        """The word number at which the content ends, and then each call."""
        if not (calls := len(self.tools)):
            return [self.words]
        preamble = min(self.preamble, max(self.words - calls, 0))
        return [preamble + (self.words - preamble) * call // calls for call in range(calls + 1)]

    def _content(self, numbers: range, begun: OpenTurn | None) -> Section:
        forced = self.schema and not self.tools
        kind = SectionKind.JSON if forced or (begun and begun.is_json) else SectionKind.TEXT
        if begun and not (forced and self.grammar_restarts):
            return _continued(kind, self.content_field, markup_of(kind), numbers, begun)
        return Section(kind, self.content_field, markup_of(kind), numbers)

    def _call(self, place: int, number: int, numbers: range, begun: OpenTurn | None) -> Section:
        slot, markup = CallSlot(number, self.tools[place]), markup_of(SectionKind.CALL, self.tools[place])
        if not begun:
            return Section(SectionKind.CALL, slot, markup, numbers)
        section = _continued(SectionKind.CALL, slot, markup, numbers, begun)
        if self.parses_open_call:
            return section
        # The parser saw no opening tag, so it takes the rest of the call for content.
        return section._replace(field="content", markup=Markup("", section.markup.head, section.markup.tail))


def _continued(kind: SectionKind, field: Field, markup: Markup, numbers: range, turn: OpenTurn) -> Section:
    left = markup.after(turn.written)
    if left.tail != markup.tail:
        return Section(kind, field, left, range(0))
    if turn.half_word and not left.head:
        numbers = range(numbers.start, max(numbers.stop, numbers.start + 1))
        return Section(kind, field, left, numbers, turn.half_word)
    return Section(kind, field, left, numbers)


def overlap(text: str, following: str) -> int:
    """How much of the start of `following` the text ends in."""
    return next(size for size in range(len(following), -1, -1) if text.endswith(following[:size]))


def words_of(section: Section, stem: str) -> Iterator[str]:
    words = (f"{stem}{number}" for number in section.numbers)
    if section.half_word:
        yield _text.completed(section.half_word, next(words))[len(section.half_word) :]
    yield from words


def subwords(field: Field, text: str) -> list[Token]:
    return [(field, _tokenizer.decode([token]) if field else "", token) for token in _tokenizer.encode(text)]


def subword_tokens(section: Section, stem: str) -> list[Token]:
    """Tags, punctuation and pieces of words are all tokens, as they are for a real model."""
    markup, field = section.markup, section.field
    tokens = subwords(None, markup.tag)
    if tokens and isinstance(field, CallSlot):  # the parser announces a call once it has the name
        tokens[-1] = (field, "", tokens[-1][2])
    for text in (markup.opening, *words_of(section, stem), markup.closing):
        tokens += subwords(field, text)
    return tokens + subwords(None, markup.end_tag)
