"""`fabric up`, as a user runs it."""

import re
import signal
import socket

import openai
import pytest

from fabric.local.models import served_name
from fabric.local.server import listening
from fabric.testing import read
from tests.support import free_port, until
from tests.support.family import Family
from tests.support.model import QUESTION, is_answer, model, model_env
from tests.support.rig import FABRIC

HI = [{"role": "user", "content": "hi"}]


class Up:
    def __init__(self, rig, *flags, redis=None, env=None):
        self.family = Family()
        redis = redis or f"redis://127.0.0.1:{free_port()}"
        argv = [*FABRIC, "up", "--redis", redis, "--port", free_port(), *flags]
        self.process = rig.process(*argv, name="up", env=self.family.env | (env or {}))
        self._rig = rig

    def client(self):
        url = self.process.until(lambda: re.search(r"^http://\S+$", self.process.log, re.MULTILINE))[0]
        assert self.family.members()
        return self._rig.own(openai.OpenAI(base_url=url, api_key="-", max_retries=0))

    def ended(self):
        status = self.process.wait()
        until(lambda: not self.family.members())
        assert "Traceback" not in self.process.log
        return status


def test_it_starts_redis_and_lets_an_open_stream_finish_on_ctrl_c(rig):
    engine = rig.engine()
    up = Up(rig, "--engine", engine.url)
    client = up.client()
    until(lambda: client.models.list().data)
    assert f"The console is at http://127.0.0.1:{client.base_url.port}/console\n" in up.process.log
    engine.inject("hold", after=3)
    stream = client.chat.completions.create(model="m", messages=HI, stream=True, max_tokens=10)

    up.process.signal(signal.SIGINT)
    until(lambda: not listening("127.0.0.1", client.base_url.port))
    until(lambda: engine.stats().held)
    engine.release()
    assert read("".join(c.choices[0].delta.content or "" for c in stream if c.choices)).tokens == 10
    assert up.ended() == 0


def test_it_joins_a_running_redis_with_a_worker_for_each_engine(rig):
    engines = [rig.engine(models=[name]).url for name in ("one", "two")]
    up = Up(rig, "--engine", engines[0], "--engine", engines[1], "--capacity", 3, redis=rig.url)
    up.client()
    until(lambda: len(rig.fleet().workers) == 2)
    assert sorted((w.models, w.capacity) for w in rig.fleet().workers) == [(("one",), 3), (("two",), 3)]
    up.process.terminate()
    assert up.ended() == 0
    assert rig.fleet().workers == ()


def test_it_runs_until_its_last_worker_is_gone(rig):
    up = Up(rig, "--engine", rig.engine().url, "--engine", rig.engine().url)
    client = up.client()
    first, second = up.family.members("fabric worker")
    first.kill()
    up.process.until(lambda: "was killed by signal 9" in up.process.log)
    assert read(client.chat.completions.create(model="m", messages=HI).choices[0].message.content).tokens
    second.kill()
    assert up.ended() == 1
    assert up.process.log.endswith("fabric: No worker is left.\n")


def test_nothing_outlives_its_sigkill(rig):
    up = Up(rig, "--engine", rig.engine().url)
    up.client()
    assert all(map(up.family.members, ["-server", "fabric worker", "fabric gateway"]))
    up.process.kill()
    assert up.ended() == -signal.SIGKILL


@pytest.mark.parametrize(
    "flags",
    [
        "--engine nonsense",
        "--engine {engine} --model ./x",
        "--engine {engine} --port {busy}",
        "--engine {engine} --redis nonsense",
        "--engine {engine} --redis redis://127.0.0.1:99999",
        "--engine {engine} --redis redis://:hunter2@127.0.0.1:{unused}",
    ],
)
def test_a_mistake_gives_one_line(rig, flags):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = flags.format(engine=rig.engine().url, busy=busy.getsockname()[1], unused=free_port())
        up = Up(rig, *flags.split())
        assert up.ended() == 1
    [line] = up.process.log.splitlines()
    assert line.startswith("fabric: ")
    assert "hunter2" not in line


@pytest.mark.real
def test_with_no_engine_it_serves_the_small_model(rig):
    up = Up(rig, env=model_env())
    client = up.client()
    until(lambda: client.models.list().data)
    question = [{"role": "user", "content": QUESTION}]
    reply = client.chat.completions.create(
        model=served_name(model()), messages=question, temperature=0, max_tokens=10
    )
    assert is_answer(reply.choices[0].message.content)
    up.process.terminate()
    assert up.ended() == 0
