import json
import random
import signal

import pytest

from fabric.testing import read
from tests.support import until
from tests.support.servers import RedisServer

RUN = "batch", "in.jsonl", "--output", "out.jsonl"


def write(rig, lines):
    (rig.folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def prompts(rig, count):
    write(rig, ({"prompt": f"prompt {n};"} for n in range(1, count + 1)))


def written(rig):
    path = rig.folder / "out.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def output(rig):
    lines = [json.loads(text) for text in (rig.folder / "out.jsonl").read_text().splitlines()]
    by_id = {line["custom_id"]: line for line in lines}
    assert len(by_id) == len(lines)
    return by_id


def assert_all_answered(rig, count):
    lines = output(rig)
    assert set(lines) == {str(n) for n in range(1, count + 1)}
    for id, line in lines.items():
        assert read(line["response"]["body"]["choices"][0]["message"]["content"]).answers(f"prompt {id};")


def test_failures_are_recorded_counted_and_retried(rig, engine):
    embedding = {"custom_id": "v", "method": "POST", "url": "/v1/embeddings", "body": {"input": "a"}}
    write(rig, [embedding, {"prompt": "fine"}, {"prompt": "refused"}, {"prompt": "a", "model": "other"}])
    engine.inject("status", status=400, when="refused")
    run = *RUN, "--model", "m", "--max-tokens", 3

    first = rig.cli(*run)
    assert (first.returncode, first.stdout) == (2, "")
    assert "4/4" in first.stderr and "2 done, 2 failed" in first.stderr
    lines = output(rig)
    assert list(lines["v"]) == ["id", "custom_id", "response", "error", "request_digest"]
    assert lines["v"]["response"]["body"]["data"][0]["embedding"]
    assert (lines["2"]["response"]["status_code"], lines["2"]["error"]) == (200, None)
    assert lines["2"]["response"]["body"]["usage"]["completion_tokens"] == 3
    assert (lines["3"]["response"]["status_code"], lines["3"]["error"]["code"]) == (400, "engine_error")
    assert (lines["4"]["response"], lines["4"]["error"]["code"]) == (None, "unknown_model")

    assert (rig.cli(*run, "--no-retry").returncode, output(rig)) == (2, lines)
    assert rig.cli(*run).returncode == 1
    assert (output(rig)["2"], output(rig)["3"]["error"], engine.stats().requests) == (lines["2"], None, 4)


def test_killed_again_and_again_it_does_each_line_once(rig, engine):
    prompts(rig, 1000)
    chance = random.Random(1)
    for goal in sorted(chance.sample(range(600), 5)):
        command = rig.spawn(*RUN)
        command.until(lambda goal=goal: written(rig) > goal)
        command.kill()
    assert rig.cli(*RUN).returncode == 0
    assert_all_answered(rig, 1000)
    assert engine.stats().requests == 1000


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_lines_in_flight_go_on_and_are_found_again(rig, engine, number):
    prompts(rig, 20)
    engine.inject("hold", times=4)
    command = rig.spawn(*RUN)
    command.until(lambda: sum(model.queued for model in rig.fleet().models) == engine.stats().held == 4)
    command.signal(number)
    assert command.wait() != 0
    assert "Traceback" not in command.log
    engine.release()
    until(lambda: engine.stats().finished == 8)
    assert rig.cli(*RUN).returncode == 0
    assert_all_answered(rig, 20)
    assert (engine.stats().requests, engine.stats().aborted) == (20, 0)


@pytest.mark.standalone
def test_a_slow_line_holds_up_no_other_and_a_second_run_is_refused(rig, engine):
    prompts(rig, 300)
    engine.inject("hold", when="prompt 1;")
    command = rig.spawn(*RUN)
    command.until(lambda: written(rig) == 299)
    until(lambda: rig.redis.client.dbsize() < 40)  # finished jobs do not pile up
    second = rig.cli(*RUN)
    assert (second.returncode, "Another" in second.stderr) == (1, True)
    engine.release()
    assert command.wait() == 0
    assert_all_answered(rig, 300)


def test_it_gives_way_to_interactive_work(rig, engine):
    prompts(rig, 8)
    engine.inject("hold", after=1, when="prompt", times=None)
    command = rig.spawn(*RUN)
    command.until(lambda: engine.stats().held == 4)
    assert rig.cli("generate", "urgent").returncode == 0
    engine.clear()
    engine.release()
    assert command.wait() == 0
    assert_all_answered(rig, 8)


def test_it_outlasts_a_redis_that_comes_back_empty(rig):
    server, engine = rig.use(RedisServer), rig.engine(pace=0)
    rig.worker(engine, "--capacity", 4)
    prompts(rig, 30)
    engine.inject("hold", times=4)
    command = rig.spawn(*RUN)
    command.until(lambda: engine.stats().held == 4)
    server.kill()
    server.start()
    engine.release()
    assert command.wait() == 0
    assert_all_answered(rig, 30)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["in.jsonl", "-o", "./in.jsonl"], "is the input"),
        (["missing.jsonl", "-o", "out.jsonl"], "missing.jsonl"),
        (["in.jsonl", "-o", "out.jsonl", "--model", "other"], "other"),
        (["in.jsonl", "-o", "out.jsonl", "--timeout", "-1"], "timeout"),
    ],
)
def test_a_mistake_gives_one_line_and_touches_no_file(rig, args, named):
    prompts(rig, 1)
    done = rig.cli("batch", *args)
    assert (done.returncode, done.stderr.count("\n"), named in done.stderr) == (1, 1, True)
    assert (rig.folder / "in.jsonl").read_text() == '{"prompt": "prompt 1;"}\n'
    assert not (rig.folder / "out.jsonl").exists()


def test_nothing_runs_if_any_line_is_bad(rig, engine):
    write(rig, [{"prompt": "a"}, {"prompt": None}, {"prompt": "c", "custom_id": "1"}])
    done = rig.cli(*RUN)
    assert (done.returncode, engine.stats().requests, written(rig)) == (1, 0, 0)
    assert "line 2:" in done.stderr and "line 3: duplicate" in done.stderr


def test_it_says_what_no_worker_offers_and_waits(rig, engine):
    prompts(rig, 3)
    command = rig.spawn(*RUN, "--requires", "gpu")
    command.until(lambda: "No worker is ready for m + gpu" in command.log)
    rig.worker(engine, "--capability", "gpu")
    assert command.wait() == 0
    assert_all_answered(rig, 3)
