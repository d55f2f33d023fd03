"""The token ids of an answer: taken out of the engine's events, and stored beside the output.

They are stored as runs. A run is a position, a count and that many ids, each a little-endian uint32,
and replaces whatever stood from its position on. So a run that is stored twice does no harm.
"""

import re
import struct
from array import array
from collections.abc import Iterable

from fabric.jobs import Delivered

# Inside a JSON string these quotes would be escaped, so no text of the model's can match.
_IDS = re.compile(rb'"token_ids": ?\[([\d, ]*)\]')
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[([\d, ]*)\]')
_RUN_OF_ONE = struct.Struct("<III")


def prompt_ids(event: bytes) -> list[int] | None:
    return _parse(found[1]) if (found := _PROMPT_IDS.search(event)) else None


def stored_ids(delivered: Delivered) -> list[int] | None:
    """The ids of all the delivered output, or None if some attempt's engine did not tell them."""
    stored = [*(checkpoint.token_ids for checkpoint in delivered.checkpoints), delivered.token_ids]
    ids: list[int] = []
    for runs in stored:
        if runs is None:
            return None
        at = 0
        while at < len(runs):
            position, count = struct.unpack_from("<II", runs, at)
            if position > len(ids):
                return None
            ids[position:] = struct.unpack_from(f"<{count}I", runs, at + 8)
            at += 8 + 4 * count
    return ids


class TokenIdLog:
    """Collects the ids in one reply. With `hide`, the caller did not ask for them and does not get them."""

    def __init__(
        self, *, hide: bool, earlier: Iterable[int] = (), sent_prompt: list[int] | None = None
    ) -> None:
        self.complete = True
        """False once the engine has sent output without its ids."""
        self.prompt_ignored = sent_prompt is not None
        """Whether the engine has yet to confirm that it used `sent_prompt`."""
        self.hide, self._sent_prompt = hide, sent_prompt
        self._ids = array("I", earlier)
        self._written, self._checkpointed = len(self._ids), 0
        self._first_event = True

    def take(self, event: bytes) -> tuple[bytes, bool]:
        """The event as the engine would have sent it unasked, and whether it held ids."""
        if self._first_event and (found := _PROMPT_IDS.search(event)):
            self._first_event = False
            if self._sent_prompt is not None:
                self.prompt_ignored = _parse(found[1]) != self._sent_prompt
            if self.hide or self._sent_prompt is not None:
                event = b'%b"prompt_token_ids":null%b' % (event[: found.start()], event[found.end() :])
        if not (found := _IDS.search(event)):
            return event, False
        try:
            if (digits := found[1]).isdigit():  # nearly always just one
                self._ids.append(int(digits))
            else:
                self._ids.extend(_parse(digits))
        except (ValueError, OverflowError):
            self.complete = False
        return event.replace(found[0], b'"token_ids":null', 1) if self.hide else event, True

    def since_write(self) -> bytes:
        start, self._written = self._written, len(self._ids)
        return self._run(start) if self.complete else b""

    def since_checkpoint(self) -> bytes | None:
        start, self._checkpointed = self._checkpointed, len(self._ids)
        return self._run(start) if self.complete else None

    def _run(self, start: int) -> bytes:
        if start + 1 == len(self._ids):
            return _RUN_OF_ONE.pack(start, 1, self._ids[start])
        ids = self._ids[start:]
        return struct.pack(f"<II{len(ids)}I", start, len(ids), *ids)


def _parse(digits: bytes) -> list[int]:
    return list(map(int, digits.split(b","))) if digits else []
