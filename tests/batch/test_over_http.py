"""`fabric batch --url`, where it differs from a batch on Redis."""

import asyncio
import itertools
import json
import signal
from contextlib import closing

import openai
import pytest

from fabric.batch import on_gateway
from fabric.batch.api import BatchApi
from fabric.batch.run import Arguments, CommandRun
from fabric.sdk.gateways import Gateways
from tests.batch.test_backends import assert_answered, results, write
from tests.support import until

RUN = "batch", "in.csv", "-o", "out.csv", "--prompt", "Ask {q}.", "--max-tokens", 3
QUESTIONS = [f"{'quick' if n < 4 else 'slow'} {n}" for n in range(20)]
NO_REDIS = {"FABRIC_REDIS_URL": "not a URL"}


@pytest.fixture
def gateway(rig, engine):
    write(rig.folder / "in.csv", QUESTIONS)
    return rig.gateway("--files", rig.folder / "files")


def stored(gateway, key="none"):
    """The gateway's files and batches."""
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key) as client:
        return list(client.files.list()), list(client.batches.list())


def hand_over(rig, engine, gateway, *flags, key=""):
    """Starts the command, and returns it once the quick lines are done and the slow ones held."""
    engine.inject("hold", when="slow", times=None)
    command = rig.spawn(*RUN, "--url", gateway.url, *flags, env={"FABRIC_API_KEY": key})
    command.until(lambda: "The fabric has the batch" in command.log and engine.stats().held == 4)
    command.until(lambda: stored(gateway, key or "none")[1][0].request_counts.completed == 4)
    return command


def let_go(engine):
    engine.clear()
    engine.release()


def test_it_finishes_with_the_command_closed_and_needs_only_a_url_and_a_key(rig, engine):
    write(rig.folder / "in.csv", QUESTIONS)
    key, other = (rig.cli("keys", "create", name, "--tenant", name).stdout.split()[0] for name in "ab")
    gateway = rig.gateway("--files", rig.folder / "files")
    command = hand_over(rig, engine, gateway, key=key)
    command.signal(signal.SIGINT)
    assert command.wait() != 0
    assert "attaches again" in command.log and "Traceback" not in command.log
    let_go(engine)
    until(lambda: stored(gateway, key)[1][0].status == "completed")

    env = NO_REDIS | {"FABRIC_URL": gateway.url}
    slips = {
        "Give its --url": rig.cli(*RUN),
        "key that started it": rig.cli(*RUN, env=env | {"FABRIC_API_KEY": other}),
        "key": rig.cli(*RUN, env=env | {"FABRIC_API_KEY": "wrong"}),
        "different input": rig.cli(*RUN, "--prompt", "Other {q}", env=env | {"FABRIC_API_KEY": key}),
    }
    for cause, done in slips.items():
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr

    assert rig.cli(*RUN, env=env | {"FABRIC_API_KEY": key}).returncode == 0
    assert_answered(rig.folder / "out.csv", QUESTIONS)
    files, batches = stored(gateway, key)
    assert (engine.stats().requests, files, len(batches)) == (20, [], 1)
    assert not list(rig.folder.glob("*.pending"))


def test_cancelling_keeps_what_was_done_and_a_rerun_does_the_rest(rig, engine, gateway):
    hand_over(rig, engine, gateway).kill()
    assert rig.cli(*RUN, "--url", gateway.url, "--cancel").returncode == 0
    before = results(rig.folder / "out.csv")
    assert [(error or "").partition(":")[0] for _, error in before] == [""] * 4 + ["batch_cancelled"] * 16
    until(lambda: (stats := engine.stats()).aborted == stats.requests - 4)
    assert stored(gateway)[0] == []

    let_go(engine)
    assert rig.cli(*RUN, "--url", gateway.url).returncode == 0
    assert_answered(rig.folder / "out.csv", QUESTIONS)
    assert sum(b"quick" in request.body for request in engine.requests()) == 4


def test_an_edit_while_it_is_detached_keeps_the_answers_that_still_fit(rig, engine, gateway):
    hand_over(rig, engine, gateway).kill()
    write(rig.folder / "in.csv", edited := ["new", "quick 2", "quick 1", "quick 0"])
    assert rig.cli(*RUN, "--url", gateway.url).returncode == 0
    assert_answered(rig.folder / "out.csv", edited)
    assert sum(b"quick" in request.body for request in engine.requests()) == 4
    assert [batch.status for batch in stored(gateway)[1]] == ["completed", "cancelled"]
    assert (rig.folder / "out.csv.jsonl.stale").read_text().count("\n") == 1


def test_results_that_the_gateway_no_longer_has_are_run_again(rig, engine, gateway):
    hand_over(rig, engine, gateway).kill()
    let_go(engine)
    file_id = until(lambda: stored(gateway)[1][0].output_file_id)
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        client.files.delete(file_id)
    assert rig.cli(*RUN, "--url", gateway.url).returncode == 0
    assert_answered(rig.folder / "out.csv", QUESTIONS)


@pytest.mark.slow
def test_it_goes_on_through_another_gateway(rig, engine, gateway):
    spare = rig.gateway("--files", rig.folder / "files")
    command = hand_over(rig, engine, gateway, "--url", spare.url)
    gateway.kill()
    let_go(engine)
    assert command.wait() == 0
    assert_answered(rig.folder / "out.csv", QUESTIONS)


def test_its_jobs_have_the_options_given_and_it_says_what_they_wait_for(rig, engine, gateway):
    command = rig.spawn(*RUN, "--url", gateway.url, "--requires", "gpu", "--priority", -3, "--timeout", 900)
    jobs = command.until(lambda: json.loads(rig.cli("jobs", "list", "--json").stdout))
    assert {(job["priority"], *job["requires"]) for job in jobs} == {(-3, "gpu")}
    assert stored(gateway)[1][0].completion_window == "900s"
    command.until(lambda: "is waiting: " in command.log)
    rig.worker(engine, "--capability", "gpu")
    assert command.wait() == 0


def test_a_route_that_the_api_refuses_fails_only_its_own_lines(rig, gateway):
    (rig.folder / "in.jsonl").write_text('{"custom_id": "x", "url": "/own", "body": {}}\n{"prompt": "a"}\n')
    done = rig.cli("batch", "in.jsonl", "-o", "out.jsonl", "--url", gateway.url)
    assert (done.returncode, "1 done, 1 failed" in done.stderr, "endpoint" in done.stderr) == (1, True, True)
    assert stored(gateway)[0] == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--window", 2], "--window"), (["--tenant", "t"], "--tenant"), (["--cancel"], "Nothing to cancel")],
)
def test_a_flag_that_cannot_apply_is_named(rig, gateway, flags, cause):
    done = rig.cli(*RUN, "--url", gateway.url, *flags)
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True)
    assert not list(rig.folder.glob("out.*"))


class Died(BaseException):
    pass


class DyingGateways(Gateways):
    """Dies when a change has been made on the gateway, before the command has heard of it."""

    changes_left = -1

    async def call(self, method, path, **options):
        reply = await super().call(method, path, **options)
        self.changes_left -= method != "GET"
        if not self.changes_left:
            raise Died
        return reply


async def run_in_parts(rig, gateway, output, *, die_at=-1, note=print):
    async with DyingGateways(gateway.url) as gateways:
        gateways.changes_left = die_at
        options = {"timeout": 3600, "headers": {}, "cancel": False, "overwrite": False, "note": note}
        arguments = Arguments(input=rig.folder / "in.csv", output=output, prompt="Ask {q}.", max_tokens=3)
        with closing(CommandRun(arguments, note)) as run:
            run.finish(await run.answer(on_gateway.GatewayBackend(BatchApi(gateways), **options)))


def test_dying_after_any_call_runs_nothing_twice(rig, engine, gateway, monkeypatch):
    monkeypatch.setattr(on_gateway, "PART_LINES", 12)
    for step in itertools.count(1):
        output = rig.folder / f"{step}.csv"
        try:
            asyncio.run(run_in_parts(rig, gateway, output, die_at=step))
            break
        except Died:
            asyncio.run(run_in_parts(rig, gateway, output))
        assert_answered(output, QUESTIONS)
        assert engine.stats().requests == 20 * step
    assert step == 2 * 4 + 1  # for each part an upload, a batch and two deletions
    assert len(stored(gateway)[0]) == 2  # the uploads whose ids it never learned, which expire


def test_a_batch_larger_than_the_file_quota_goes_a_part_at_a_time(rig, engine, monkeypatch):
    monkeypatch.setattr(on_gateway, "PART_BYTES", 300_000)
    gateway, notes = rig.gateway("--files", rig.folder / "files", "--file-quota", 500_000), []
    write(rig.folder / "in.csv", questions := [f"{n} {'x' * 50_000}" for n in range(18)])
    asyncio.run(run_in_parts(rig, gateway, rig.folder / "out.csv", note=notes.append))
    assert_answered(rig.folder / "out.csv", questions)
    assert any("no room" in note for note in notes)


def test_a_line_that_fails_the_gateways_validation_is_named(rig, engine):
    gateway = rig.gateway("--files", rig.folder / "files", "--max-body", 10_000)
    write(rig.folder / "in.csv", ["a", "x" * 20_000, "b"])
    done = rig.cli(*RUN, "--url", gateway.url)
    assert (done.returncode, "The gateway refused '2'" in done.stderr) == (3, True), done.stderr


def test_an_unknown_model_is_refused_before_anything_is_handed_over(rig, gateway):
    done = rig.cli(*RUN, "--url", gateway.url, "--model", "other")
    assert done.returncode == 1 and "No worker serves 'other'" in done.stderr
    assert stored(gateway) == ([], []) and not list(rig.folder.glob("out.csv*"))
