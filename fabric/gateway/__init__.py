"""The HTTP front. It keeps no state of its own, so any gateway serves any job.

A request passes through server (connections), api (routes), access (keys), intake (headers and body
to a job) and relay (a job's output to the client). Only server and exchange know the HTTP library.
"""

from fabric.gateway.server import Gateway
from fabric.gateway.settings import GatewaySettings

__all__ = ["Gateway", "GatewaySettings"]
