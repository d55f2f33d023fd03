"""Cuts text into sentences as it arrives. Where the chunks happen to break makes no difference."""

import re
from typing import NamedTuple
from unicodedata import east_asian_width

_STOPS = frozenset(".!?…؟।。！？．｡")
_CLOSERS = frozenset("\"')]}*_»”’）」』】》〉")
_ABBREVIATION = re.compile(
    r"^\d{1,3}\.$"  # the number of a list item
    r"|(?<![\w'’°])(?:[A-HJ-Z]|Mrs?|Ms|Dr|Prof|St|Fig|vs|cf|[Ee]\.g|[Ii]\.e)\.$"
)
_LOOK_BACK = 8  # more than the longest abbreviation


class Sentence(NamedTuple):
    gap: str
    """The white space between the last sentence and this one."""
    text: str


class SentenceSplitter:
    """Ends a sentence only once it has seen the next character: `14` may follow `3.`, and `」` `。`."""

    def __init__(self) -> None:
        self._gap: list[str] = []
        self._text: list[str] = []
        self._stop = ""
        """The punctuation mark that the text ends with, not counting closing quotes and brackets."""

    def feed(self, chunk: str) -> list[Sentence]:
        """The sentences that this chunk completes."""
        whole = []
        for char in chunk:
            if self._ends_before(char):
                whole += self.flush()
            (self._gap if char.isspace() and not self._text else self._text).append(char)
            if char not in _CLOSERS:
                self._stop = char if char in _STOPS else ""
        return whole

    def flush(self) -> list[Sentence]:
        """What is left, as a sentence, unless it is only white space."""
        if not self._text:
            return []
        text = "".join(self._text)
        sentence = Sentence("".join(self._gap), text.rstrip())
        self._gap, self._text, self._stop = list(text[len(sentence.text) :]), [], ""
        return [sentence]

    def _ends_before(self, char: str) -> bool:
        if char == "\n":
            return True
        if not self._stop or char in _STOPS or char in _CLOSERS:
            return False
        if char.isspace():
            return not _ABBREVIATION.search("".join(self._text[-_LOOK_BACK:]))
        # Chinese and Japanese put no space between sentences.
        if self._stop == "．":
            return not char.isdigit()
        return self._stop in "。！？｡" or (self._stop in "!?" and east_asian_width(char) == "W")
