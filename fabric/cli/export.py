"""`fabric export`"""

import sys

import msgspec

from fabric.cli._ask import ask
from fabric.cli._options import GatewayUrls, RedisUrl


def command(url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Print the model names, tenants and prices as TOML, for `fabric apply`. No secret is in it."""
    sys.stdout.buffer.write(msgspec.toml.encode(ask(url, redis, lambda admin: admin.config())))
