"""The client behind the module's functions."""

import os

from fabric.sdk.blocking import Client
from fabric.sdk.portal import Portal


class DefaultClient(Client):
    """Reads the environment when it is used: a notebook often sets FABRIC_REDIS_URL after a first try."""

    def __init__(self) -> None:
        self._clients: dict[tuple[str | None, ...], Client] = {}

    def __reduce__(self) -> str:
        return "client"  # by name, so that `fabric.generate` and its jobs can be sent to a process pool

    @property
    def portal(self) -> Portal:
        where = os.environ.get("FABRIC_REDIS_URL"), os.environ.get("FABRIC_NAMESPACE")
        return (self._clients.get(where) or self._clients.setdefault(where, Client())).portal


client = DefaultClient()

available = client.available
embed = client.embed
generate = client.generate
job = client.job
map = client.map
request = client.request
request_stream = client.request_stream
stream = client.stream
submit = client.submit
workers = client.workers
