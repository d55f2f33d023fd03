"""Checks JSON whose second half was written with no grammar."""

import asyncio
import re
import sys
from asyncio.subprocess import DEVNULL, PIPE
from pathlib import Path

from fabric.protocol.json import dumps

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+(?P<closed>")?|[\[\]{}]', re.DOTALL)
_VALIDATOR = Path(__file__).with_name("validate_json.py")
_VALIDATION_TIMEOUT = 30


class JsonScanner:
    """Follows the text of a JSON answer, to find where its top-level object or array ends."""

    def __init__(self, delivered: str) -> None:
        self.complete = False
        self._pieces = [delivered]
        self._unscanned, self._depth = "", 0
        self._scan(delivered)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, piece: str) -> str:
        """The next piece, less anything but whitespace that follows the JSON."""
        surplus = piece if self.complete else self._scan(piece)
        if surplus.strip():
            piece = piece.removesuffix(surplus)
        self._pieces.append(piece)
        return piece

    def _scan(self, piece: str) -> str:
        """Returns what follows the end of the JSON."""
        text = self._unscanned + piece
        self._unscanned = ""
        for token in _TOKEN.finditer(text):
            if token[0][0] != '"':
                self._depth += 1 if token[0] in "[{" else -1
                if self._depth <= 0:
                    self.complete = True
                    return text[token.end() :]
            elif not token["closed"]:  # only the state matters: inside a string, perhaps after a backslash
                self._unscanned = '"' + text[token.end() :]
                break
        return ""


async def is_valid(text: str, schema: object, *, cut_short: bool = False) -> bool:
    """A caller's schema can take any time to check, by its `pattern` or its `$ref`s, so a process does it."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", str(_VALIDATOR), stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL
    )
    try:
        async with asyncio.timeout(_VALIDATION_TIMEOUT):
            await process.communicate(dumps([text, schema, cut_short]))
    except TimeoutError:
        return False
    finally:
        if process.returncode is None:
            process.kill()
    return process.returncode == 0
