"""`fabric jobs`, `fabric drain` and `fabric configure`."""

import json
import re

import pytest

import fabric
from fabric.testing import read
from tests.support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:No worker has served")


def story(run, job):
    """Its events, without their times."""
    events = run("jobs", "show", job.id).out.split("\n\n")[1]
    return [re.sub(r"[\d.,]+( ms| s)?(?=[ .])", "N", line[12:]) for line in events.splitlines()]


def listed(run, *flags):
    return [job["id"] for job in json.loads(run("jobs", "list", "--json", *flags).out)]


def test_show_tells_where_a_job_waited_ran_failed_and_continued(rig, client, run):
    job = client.submit("hi", model="m", max_tokens=8, priority=4)
    [waiting] = story(run, job)
    assert waiting.startswith("Waiting for a ready worker")

    first, second = rig.engine(name="a"), rig.engine(name="b")
    first.inject("hold", after=3)
    rig.worker(first, "--name", "ada")
    next(chunk for chunk in job.stream() if chunk.text)
    assert story(run, job) == ["Waited N for a worker.", "Started on ada.", "Running on ada."]

    rig.worker(second, "--name", "bob")
    first.kill()
    assert read(job.result().text).tokens == 8
    waited, started, left, continued, done = story(run, job)
    assert (waited, started) == ("Waited N for a worker.", "Started on ada.")
    assert re.fullmatch(r"Left ada: .*engine.*", left, re.IGNORECASE)
    assert (continued, done) == ("Continued on bob from byte N.", "Done.")
    ran = run("jobs", "show", job.id)
    assert [ran.row(fact)[1] for fact in ("state", "priority", "attempts")] == ["done", "4", "2"]
    assert json.loads(run("jobs", "show", job.id, "--json").out)["setbacks"][0]["worker"] == "ada"


def test_a_failed_job_is_listed_and_retried(rig, client, run):
    engine = rig.engine()
    rig.worker(engine, "--name", "ada")
    engine.inject("status", status=503, times=2)
    failed = client.submit("a private prompt", max_attempts=2)
    with pytest.raises(fabric.EngineError):
        failed.result()

    assert listed(run, "--state", "FAILED") == [failed.id]
    row = run("jobs", "list").row(failed.id)
    assert row[1:3] == ["failed", "m"] and "503" in " ".join(row)
    *_, left, again, end = story(run, failed)
    assert (left[:9], again, end[:7]) == ("Left ada:", "Restarted on ada.", "Failed:")
    assert "private" not in run("jobs", "show", failed.id, "--json").out

    new = client.job(run("jobs", "retry", failed.id).out.removesuffix("\n"))
    assert read(new.result().text).answers("a private prompt")
    assert listed(run) == [new.id, failed.id]
    assert "Only a failed or cancelled job" in run("jobs", "retry", new.id).mistake
    assert run("jobs", "cancel", new.id).out == f"{new.id} had already ended: done.\n"


def test_cancel_tells_the_reader_and_list_filters(client, run):
    assert run("jobs", "list") == (0, "", "There are no jobs.\n")
    one, two = client.submit("one", model="m"), client.submit("two", model="m")
    assert run("jobs", "cancel", one.id, "--reason", "too late") == (0, f"{one.id} is cancelled.\n", "")
    with pytest.raises(fabric.JobCancelled, match="too late"):
        one.result()

    assert story(run, one) == ["Cancelled: too late"]
    assert listed(run, "--state", "queued") == [two.id]
    assert listed(run, "--state", "cancelled") == [one.id]
    assert listed(run, "--state", "running") == []
    few = run("jobs", "list", "--limit", 1)
    assert len(few.out.splitlines()) == 2 and "--limit" in few.err
    for verb in ("show", "cancel", "retry"):
        assert "0" * 32 in run("jobs", verb, "job-0-" + "0" * 32).mistake


def test_a_drained_worker_finishes_its_job_and_takes_no_more_until_undone(rig, client, run):
    assert "No worker is alive" in run("drain", "ada").mistake
    engine = rig.engine()
    worker = rig.worker(engine, "--name", "ada", "--shard", 1)
    assert "The workers are: ada." in run("drain", "adda").mistake
    engine.inject("hold", after=1)
    running = client.submit("hi", model="m")
    until(lambda: engine.stats().held)

    assert run("drain", "ada") == (0, "ada is draining, with 1 job(s) running.\n", "")
    later = client.submit("hi", model="m")
    waiter = rig.spawn("drain", "ada", "--wait")
    waiter.until(lambda: "Waiting for 1 running job" in waiter.log)
    engine.release()
    assert waiter.wait() == 0 and "with 0 job(s) running" in waiter.log
    assert (running.status().state, later.status().state) == ("done", "queued")

    assert run("drain", worker.id, "--undo").out.startswith("ada is ready")
    assert later.result().worker == "ada"


def test_configure_changes_limits_for_every_caller(rig, client, run):
    assert " ".join(run("configure").row("0")) == "0 fastest 0.25 3 100000 10000 1000000 0 30 86400 50000 1"
    assert run("configure", "--max-queued", 1, "--policy", "round-robin").row("0")[1] == "round-robin"
    client.submit("one", model="other")
    with pytest.raises(fabric.QueueFull):
        client.submit("two", model="other")

    for flag, bad in [
        ("--max-queued", 0),
        ("--max-lanes", 10**30),
        ("--warm-wait", "nan"),
        ("--caller-grace", "inf"),
    ]:
        assert flag[2:].replace("-", "_") in run("configure", flag, bad).mistake

    rig.worker(rig.engine(), "--shard", 1)
    run("configure", "--max-yields", 0)
    run("configure", "--max-lanes", 5, "--shard", 1)
    shards = json.loads(run("configure", "--json").out)
    assert [(s["max_queued"], s["max_yields"], s["max_lanes"]) for s in shards] == [
        (1, 0, 10_000),
        (100_000, 0, 5),
    ]
