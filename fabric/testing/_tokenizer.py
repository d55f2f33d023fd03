"""A reversible tokenizer with no vocabulary file, so that it is the same in every process.

An id has 32 bits. It is up to four ASCII characters, one to a byte; or one tag or other character,
shifted past a low byte of 0x80. Ids from `FIRST_WORD_ID` up are whole words, which `_word_ids` spells.
"""

import re
import struct
from collections.abc import Iterable

from fabric.testing._types import ErrorStatus

CHARS_PER_TOKEN = 4
FIRST_WORD_ID = 1 << 31

_TAGS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>")
_FIRST_TAG = 0x110000  # just past Unicode
_SINGLE = 0x80
_SINGLES = re.compile(f"({'|'.join(map(re.escape, _TAGS))}|[^\x01-\x7f])")


def encode(text: str) -> list[int]:
    ids: list[int] = []
    for place, piece in enumerate(_SINGLES.split(text)):
        if place % 2:
            code = _FIRST_TAG + _TAGS.index(piece) if piece in _TAGS else ord(piece)
            ids.append(code << 8 | _SINGLE)
        else:
            count = estimate(piece)
            ids += struct.unpack(f"<{count}I", piece.encode().ljust(count * CHARS_PER_TOKEN, b"\0"))
    return ids


def decode(ids: Iterable[int]) -> str:
    try:
        return "".join(map(_decode_one, ids))
    except (LookupError, OverflowError, TypeError, ValueError):
        raise ErrorStatus("a token id is out of vocabulary") from None


def _decode_one(token: int) -> str:
    if token >= FIRST_WORD_ID:
        raise ErrorStatus("a word's id does not hold all of its text: set tokenizer='subword' to detokenize")
    if token & 0xFF != _SINGLE:
        return token.to_bytes(CHARS_PER_TOKEN, "little").rstrip(b"\0").decode("ascii")
    code = token >> 8
    return chr(code) if code < _FIRST_TAG else _TAGS[code - _FIRST_TAG]


def estimate(text: str) -> int:
    """The number of tokens in plain ASCII text, without tokenizing it."""
    return -(-len(text) // CHARS_PER_TOKEN)
