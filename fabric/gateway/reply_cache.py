"""Lets callers that poll the same route share a reply, so that ten open consoles cost about what one does."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping

_MAX_AGE = re.compile(r"\bmax-age=(\d{1,9})\b", re.IGNORECASE)
_KEPT_FOR = 60.0
_MAX_BYTES = 16 << 20
_MAX_REPLIES = 256


class ReplyCache:
    """Only a request with `Cache-Control: max-age=N` gets a reply that was made up to N seconds before."""

    def __init__(self) -> None:
        self._replies: dict[Hashable, tuple[float, bytes]] = {}  # the oldest first
        self._making: dict[Hashable, asyncio.Event] = {}

    def clear(self) -> None:
        self._replies = {}  # a new one, so that a reply that is being made does not go into it

    async def get(
        self, key: Hashable, headers: Mapping[str, str], make: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        if not (asked := _MAX_AGE.search(headers.get("Cache-Control", ""))):
            return await make()
        oldest = time.monotonic() - min(int(asked[1]), _KEPT_FOR)
        if making := self._making.get(key):
            await making.wait()
        replies = self._replies
        if key in replies and replies[key][0] >= oldest:
            return replies[key][1]
        if key in self._making:  # the one that it waited for failed, and another is trying
            return await make()
        self._making[key], began = asyncio.Event(), time.monotonic()
        try:
            content = await make()
        finally:
            self._making.pop(key).set()
        replies.pop(key, None)
        replies[key] = began, content
        while len(replies) > _MAX_REPLIES or sum(len(kept) for _, kept in replies.values()) > _MAX_BYTES:
            del replies[next(iter(replies))]
        return content
