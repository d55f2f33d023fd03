"""Prints the gateway's OpenAPI description, from which the console's API types are generated."""

import tempfile
import urllib.request

from fabric.local.server import HOST, Server, fabric_command, free_port, listening

with tempfile.TemporaryDirectory() as folder:
    port = free_port()
    no_redis = f"unix://{folder}/absent.sock"  # the description needs none
    command = fabric_command("gateway", "--host", HOST, "--port", str(port), "--redis", no_redis)
    with Server("The gateway", command) as gateway:
        gateway.wait_until(lambda: listening(HOST, port))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        print(direct.open(f"http://{HOST}:{port}/openapi.json").read().decode())
