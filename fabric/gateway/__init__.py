"""The HTTP front. It keeps no state of its own, so any gateway serves any job.

A request passes through `middleware` (errors, CORS, auth) to its handler in `routes/`. There `body` and
`parsing` turn it into a job, and `relay` writes the job's output to the client. `app` has the routing table.
"""

from fabric.gateway.server import Gateway
from fabric.gateway.settings import GatewaySettings

__all__ = ["Gateway", "GatewaySettings"]
