"""A fleet as its operator and its teams use it: by commands, and through the official clients."""

import collections
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support import until

HELLO = [{"role": "user", "content": "hello there"}]


def run(rig, *arguments):
    done = rig.cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def ask_json(rig, *arguments):
    return json.loads(run(rig, *arguments, "--json"))


def refusal(rig, *arguments):
    """The one line with which a command refuses."""
    done = rig.cli(*arguments)
    assert (done.returncode != 0, done.stdout, done.stderr.count("\n")) == (True, "", 1), done
    return done.stderr


def serve(rig, model, *flags, **settings):
    """An engine with one model, and as `.worker` its worker."""
    engine = rig.engine(models=[model], **settings)
    engine.worker = rig.worker(engine, *flags)
    return engine


def client(rig, gateway, key="-"):
    return rig.own(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0))


def chat(api, model="m", tokens=4, **more):
    return api.chat.completions.create(model=model, messages=HELLO, max_tokens=tokens, **more)


def status_of(api, model="m", **more):
    try:
        chat(api, model, **more)
    except openai.APIStatusError as error:
        return error.status_code
    return 200


class Load:
    """Calls `request` from several threads for as long as the block lasts. Any error fails the block."""

    def __init__(self, request, threads=4):
        self.results, self._request, self._stop = [], request, threading.Event()
        self._pool = ThreadPoolExecutor(threads)
        self._threads = [self._pool.submit(self._run) for _ in range(threads)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for thread in self._threads:
            thread.result()

    def sample(self, count):
        """How often each result comes among the next `count`."""
        start = len(self.results)
        until(
            lambda: len(self.results) >= start + count or any(t.done() and t.result() for t in self._threads)
        )
        return collections.Counter(self.results[start : start + count])

    def _run(self):
        while not self._stop.is_set():
            self.results.append(self._request())
