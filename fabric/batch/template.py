"""A prompt with `{column}` in it. Not `str.format`, to which dots, colons and digits in a name are syntax."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from fabric.errors import InvalidRequest

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_ESCAPES = "Write {{ and }} for braces that are only text"


class Template:
    def __init__(self, flag: str, text: str) -> None:
        self._text = text
        found = list(_BRACES.finditer(text))
        if lone := next((match[0] for match in found if len(match[0]) == 1), None):
            raise InvalidRequest(f"{flag} has a lone {lone}. {_ESCAPES}")
        self.names = [match[1] for match in found if match[1] is not None]

    def fill(self, cells: Mapping[str, str]) -> str:
        return _BRACES.sub(lambda match: match[0][0] if match[1] is None else cells[match[1]], self._text)


def fold(name: str) -> str:
    """A column's name without what people do not take for a difference: case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def column_of(name: str, columns: Sequence[str]) -> int:
    """The column that is spelled exactly so, or else the one that `fold` makes the same."""
    found = [index for index, column in enumerate(columns) if column == name]
    found = found or [index for index, column in enumerate(columns) if fold(column) == fold(name)]
    if len(found) > 1:
        raise InvalidRequest(f"{len(found)} columns are named {name!r:.60}. Rename one")
    if not found:
        known = ", ".join(f"{column!r:.40}" for column in columns[:30])
        advice = _ESCAPES if re.search(r'["\':]|^\s*$', name) else "The names must be in the first row"
        raise InvalidRequest(f"no column is named {name!r:.60}. It has {known}. {advice}")
    return found[0]
