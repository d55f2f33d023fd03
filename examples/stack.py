"""A private fabric for one run of an example: Valkey, a small chat model, and the example's services."""

import contextlib
import os
import sys

import fabric
from fabric.local import console, models, ollama, valkey
from fabric.local.server import HOST, Server, fabric_command, free_port, listening


@contextlib.contextmanager
def private_fabric(services, pools):
    """Yields a client once the model "chat" and every pool has a worker.

    `services` is a module and its arguments; it is given a port to serve on. `pools` has each pool's route.
    """
    console.treat_sigterm_as_ctrl_c()
    try:
        with contextlib.ExitStack() as stack:
            yield _start(stack, services, pools)
    except fabric.FabricError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _start(stack, services, pools):
    # Settings meant for your real fabric must not reach this one.
    env = {name: value for name, value in os.environ.items() if not name.startswith("FABRIC_")}

    def start(name, command):
        return stack.enter_context(Server(name, command, env=env))

    redis_port = free_port()
    stack.enter_context(valkey.serve(HOST, redis_port))
    model = os.environ.get("FABRIC_LOCAL_MODEL") or models.default()
    store, chat_port = models.store(model), free_port()
    stack.enter_context(ollama.serve(store, chat_port))

    console.say("Starting the services. The first run downloads their models.")
    port = free_port()
    server = start("The example's server", [sys.executable, "-P", "-m", *services, str(port)])
    server.wait_until(lambda: listening(HOST, port))

    url = f"redis://{HOST}:{redis_port}?namespace=example"
    alias = f"chat={models.served_name(model)}:latest"
    flags = {"chat": ["--engine", f"http://{HOST}:{chat_port}", "--model", alias]}
    for pool, route in pools.items():
        flags[pool] = ["--engine", f"http://{HOST}:{port}", "--model", pool, "--route", route]
        flags[pool] += ["--health-path", "/health", "--capacity", "1"]
    workers = [start(pool, fabric_command("worker", "--redis", url, *flags[pool])) for pool in flags]
    client = stack.enter_context(fabric.Client(url))
    for worker in workers:
        worker.wait_until(lambda pool=worker.name: client.available(pool))
    return client
