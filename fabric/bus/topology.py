"""Asks Sentinels, or the nodes of a Cluster, which server is the primary now."""

import asyncio
import collections
import random
from typing import Any

from redis.exceptions import RedisError

from fabric.bus.address import Address, Node
from fabric.bus.connection import ErrorReply, connect, pack

_TIMEOUT = 3.0


class PrimaryLocator:
    def __init__(self, address: Address, slot: int) -> None:
        self._address, self._slot = address, slot
        self._discovered: list[Node] = []  # so that a Cluster is still found once its seeds are gone

    async def primary(self) -> Node | None:
        """The answer that most nodes give, since some may be behind. None for a plain address."""
        if find_primary := self._address.find_primary:
            try:
                return await find_primary()
            except RedisError as error:
                raise ConnectionError("the client's Sentinels name no primary") from error
        if self._address.kind == "single":
            return None
        nodes = {*self._address.seeds, *random.sample(self._discovered, min(3, len(self._discovered)))}
        queries = [asyncio.create_task(self._query(node)) for node in nodes]
        votes, errors = collections.Counter[Node](), []
        try:
            for query in asyncio.as_completed(queries):
                if isinstance(answer := await query, Exception):
                    errors.append(answer)
                    continue
                votes[answer] += 1
                if 2 * votes[answer] > len(nodes):  # with a majority, a frozen node need not be waited for
                    break
        finally:
            for task in queries:
                task.cancel()
        if not votes:
            raise errors[0]
        return votes.most_common(1)[0][0]

    async def _query(self, node: Node) -> Node | Exception:
        sentinel = self._address.kind == "sentinel"
        command = ("SENTINEL", "get-master-addr-by-name", self._address.service)
        try:
            async with asyncio.timeout(_TIMEOUT):
                connection = await connect(self._address, node, sentinel=sentinel)
                try:
                    reply = await connection.ask(
                        pack(command if sentinel else ("CLUSTER", "SLOTS")), _TIMEOUT
                    )
                finally:
                    await connection.close()
        except (ErrorReply, OSError) as error:
            return error
        if primary := reply if sentinel else self._slot_owner(reply, node):
            return _node(primary, node)
        return ConnectionError("no primary is known by that name, or for that slot")

    def _slot_owner(self, ranges: Any, asked: Node) -> Any:
        self._discovered = list({_node(server, asked) for _, _, *servers in ranges for server in servers})
        return next((primary for first, last, primary, *_ in ranges if first <= self._slot <= last), None)


def _node(endpoint: Any, asked: Node) -> Node:
    """A Cluster behind a load balancer names no host, which means the host that was asked."""
    host, port, *_ = endpoint
    return asked[0] if host in (None, b"", b"?") else host.decode(), int(port)
