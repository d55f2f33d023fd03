"""`fabric demo`: starts a private fabric, streams one answer, and kills its worker to show a failover."""

import contextlib
import os
import sys

from fabric.local import models, ollama, valkey
from fabric.local.console import say
from fabric.local.server import HOST, Server, fabric_command, free_port
from fabric.sdk.blocking import Client
from fabric.text import printable

WORKERS = ("worker-a", "worker-b")
KILL_AFTER = 16
"""Chunks that the first worker delivers before it is killed."""


def run(prompt: str, *, model: str | None, max_tokens: int) -> None:
    store = models.store(model or models.default())
    with contextlib.ExitStack() as stack:
        redis_port = free_port()
        redis = stack.enter_context(valkey.serve(HOST, redis_port))
        engine_port = free_port()
        stack.enter_context(ollama.serve(store, engine_port))

        # Settings meant for the user's real fabric must not reach this one.
        url = f"redis://{HOST}:{redis_port}?namespace=demo"
        env = {k: v for k, v in os.environ.items() if not k.startswith("FABRIC_")}
        flags = ["--redis", url, "--engine", f"http://{HOST}:{engine_port}"]
        workers = {
            name: stack.enter_context(Server(name, fabric_command("worker", "--name", name, *flags), env=env))
            for name in WORKERS
        }
        client = stack.enter_context(Client(url))
        for worker in workers.values():
            worker.wait_until(lambda: worker.name in _ready(client))  # noqa: B023 (called at once)
        say(f"Running {redis.name}, Ollama and two workers. Asking: {prompt}")
        _answer(client, workers, prompt, max_tokens)


def _ready(client: Client) -> list[str]:
    return [worker.name for worker in client.workers() if worker.state == "ready"]


def _answer(client: Client, workers: dict[str, Server], prompt: str, max_tokens: int) -> None:
    # Greedy, so that even a model that cannot continue an answer can replay it.
    with client.stream(prompt, max_tokens=max_tokens, temperature=0) as chunks:
        for count, chunk in enumerate(chunks, 1):
            print("\n".join(map(printable, chunk.text.split("\n"))), end="", flush=True)
            if count == KILL_AFTER:
                _kill_the_busy_worker(client, workers)
        result = chunks.result()
    print(flush=True)
    if result.attempts > 1:
        say(f"{result.worker} took over and finished the answer.")
    else:
        say(f"{result.worker} finished the answer too soon to be interrupted. Ask for a longer one.")


def _kill_the_busy_worker(client: Client, workers: dict[str, Server]) -> None:
    for worker in client.workers():
        if worker.running:
            workers[worker.name].group.stop(grace=0)
            if sys.stdout.isatty():
                say("")  # ends the answer's line
            say(f"[Killed {worker.name} with SIGKILL in mid-answer.]")
