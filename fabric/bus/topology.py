"""Asks Sentinels, or the nodes of a Cluster, which server is the primary now."""

import asyncio
import collections
import random
from typing import Any

from redis.exceptions import ClusterDownError, RedisError

from fabric.bus.address import Address, Node

_TIMEOUT = 1.0


class Locator:
    def __init__(self, address: Address, slot: int) -> None:
        self._address, self._slot = address, slot
        self._learned: list[Node] = []  # so that a Cluster is still found once its seeds are gone

    async def primary(self) -> Node | None:
        """The answer that most agree on, since some may be behind. None for a plain address."""
        if self._address.kind == "single":
            return None
        nodes = {*self._address.seeds, *random.sample(self._learned, min(3, len(self._learned)))}
        asking = [asyncio.create_task(self._ask(node)) for node in nodes]
        votes, errors = collections.Counter[Node](), []
        try:
            for answered in asyncio.as_completed(asking):
                if isinstance(answer := await answered, Exception):
                    errors.append(answer)
                    continue
                votes[answer] += 1
                if 2 * votes[answer] > len(nodes):  # a node that is frozen need not be waited for
                    break
        finally:
            for task in asking:
                task.cancel()
        if not votes:
            raise errors[0]
        return votes.most_common(1)[0][0]

    async def _ask(self, node: Node) -> Node | Exception:
        sentinel = self._address.kind == "sentinel"
        connection = self._address.dial(node, sentinel=sentinel)
        question = ("SENTINEL", "get-master-addr-by-name", self._address.service)
        try:
            async with asyncio.timeout(_TIMEOUT):
                await connection.send_command(*(question if sentinel else ("CLUSTER", "SLOTS")))
                reply = await connection.read_response()
            host, port = (reply if sentinel else self._owner(reply, node)) or (None, 0)
            if host is None:
                return ClusterDownError("no primary is known by that name, or for that slot")
            return host.decode() or node[0], int(port)
        except (RedisError, OSError) as error:
            return error
        finally:
            await connection.disconnect(nowait=True)

    def _owner(self, ranges: Any, asked: Node) -> Any:
        servers = {(host.decode() or asked[0], port) for r in ranges for host, port, *_ in r[2:]}
        self._learned = list(servers)
        return next((primary[:2] for first, last, primary, *_ in ranges if first <= self._slot <= last), None)
