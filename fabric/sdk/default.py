"""The client behind the module's functions."""

import os

from fabric.sdk.blocking import Client
from fabric.sdk.portal import Portal

_VARIABLES = "FABRIC_URL", "FABRIC_API_KEY", "FABRIC_REDIS_URL", "FABRIC_NAMESPACE"


class DefaultClient(Client):
    """Reads the environment when it is used: a notebook often sets FABRIC_URL after a first try."""

    def __init__(self) -> None:
        self._clients: dict[tuple[str | None, ...], Client] = {}

    def __reduce__(self) -> str:
        return "client"  # by name, so that `fabric.generate` and its jobs can be sent to a process pool

    @property
    def portal(self) -> Portal:
        where = tuple(os.environ.get(name) for name in _VARIABLES)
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
