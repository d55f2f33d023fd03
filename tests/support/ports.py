"""Ports that stay a test's own, even while the server on one is down."""

import random
import socket

# Below the range from which the kernel takes the ports of outgoing connections and of bind(0).
PORTS = range(10_000, 32_000)

_claims = []


def free_port():
    """Holding the UDP port of the same number claims it against every other test process."""
    while True:
        address = ("127.0.0.1", random.SystemRandom().choice(PORTS))
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(address)
            socket.create_server(address).close()
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return address[1]


def release_ports():
    """Called between tests. A server that outlives a test keeps its port by listening on it."""
    while _claims:
        _claims.pop().close()
