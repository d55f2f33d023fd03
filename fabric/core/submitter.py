"""Sends a client's new jobs to one shard, in batches."""

import asyncio
import bisect
import functools
from collections.abc import Sequence

from fabric.bus import producer
from fabric.bus.batcher import Batcher
from fabric.bus.pool import LARGE_UPLOAD
from fabric.bus.schema import Admission, Submission
from fabric.bus.schema.messages import INLINE
from fabric.bus.shard import Shard
from fabric.errors import FabricError

_SIZE_CLASSES = (INLINE, LARGE_UPLOAD)


class Submitter:
    """Jobs are batched by the size of their bodies, so that none waits for a far larger one.

    Asking Redis before an upload spares a refused body the trip, but costs a call. So a body of up to
    LARGE_UPLOAD goes unasked, for as long as such jobs are being accepted.
    """

    def __init__(self, shard: Shard, inbox: str) -> None:
        self._shard, self._inbox = shard, inbox
        self._batchers: dict[tuple[int, int], Batcher[Submission, tuple[Admission, str]]] = {}
        self._upload_first = False

    def send(self, submission: Submission, replicas: int) -> asyncio.Future[tuple[Admission, str]]:
        size = len(submission.body)
        kind = replicas, bisect.bisect_left(_SIZE_CLASSES, size)  # waiting for replicas is slow too
        if kind not in self._batchers:
            self._batchers[kind] = Batcher(functools.partial(self._submit, replicas))
        return self._batchers[kind].put(submission, size)

    async def settle(self) -> None:
        """Waits until Redis has answered every job."""
        for batcher in list(self._batchers.values()):
            await batcher.settle()

    def close(self) -> None:
        for batcher in self._batchers.values():
            batcher.close()

    async def _submit(
        self, replicas: int, jobs: Sequence[Submission]
    ) -> list[tuple[Admission, str] | FabricError]:
        if not INLINE < len(jobs[0].body) <= LARGE_UPLOAD:
            return await producer.submit(self._shard, self._inbox, jobs, replicas)
        upload_first, self._upload_first = self._upload_first, False
        replies = await producer.submit(self._shard, self._inbox, jobs, replicas, upload_first=upload_first)
        self._upload_first = all(isinstance(reply, tuple) and reply[0] == "accepted" for reply in replies)
        return replies
