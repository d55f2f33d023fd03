import json

import pytest

from fabric.core.snapshot import server_warnings
from fabric.fleet import ShardSettings, ShardStatus
from tests.support.servers import AOF, RedisServer
from tests.support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:No worker has served")

HOSTILE = "[bold]é{0}\x1b[2J\x9b\n\u202e"
ESCAPED = r"[bold]é{0}\x1b[2J\x9b\n\u202e"


def status(run):
    ran = run("status", "--json")
    assert (ran.status, ran.err) == (0, "")
    return json.loads(ran.out)


def test_an_empty_fabric_is_no_error(client, run):
    assert status(run)["workers"] == status(run)["models"] == []
    ran = run("status")
    assert ran.status == 0 and "No worker is alive" in ran.out


def test_it_follows_workers_jobs_and_health(rig, client, run):
    engine = rig.engine()
    process = rig.worker(engine, "--name", "a", "--capacity", 1, "--capability", "gpu", "--heartbeat", 0.1)
    client.generate("hi")
    engine.inject("hold", after=1)
    jobs = [client.submit("first"), client.submit("second")]
    until(lambda: engine.stats().held)

    seen = status(run)
    wanted = {"name": "a", "models": ["m"], "state": "ready", "capacity": 1, "running": 1, "role": "mixed"}
    wanted |= {"capabilities": ["gpu"], "succeeded": 1, "failed": 0, "provider": "vllm", "shard": 0}
    assert [{key: worker[key] for key in wanted} for worker in seen["workers"]] == [wanted]
    assert seen["models"] == [{"name": "m", "queued": 1, "running": 1, "workers": 1, "capacity": 1}]
    ran = run("status")
    assert ran.row("a")[:8] == ["a", "ready", "vllm", "mixed", "0", "1/1", "1", "0"]
    assert ran.row("m") == ["m", "1", "1", "1", "1"]
    assert "a free slot" in ran.out

    engine.release()
    for job in jobs:
        job.result()
    engine.configure(healthy=False)
    until(lambda: run("status").row("a")[1] == "unhealthy")
    process.kill()
    until(lambda: not status(run)["workers"])
    assert status(run)["models"] == [{"name": "m", "queued": 0, "running": 0, "workers": 0, "capacity": 0}]


def test_it_shows_roles_continuation_and_all_shards(rig, client, run):
    config = rig.folder / "workers.toml"
    config.write_text(f"""
        [[worker]]
        name = "p"
        engine = "{rig.engine(role="prefill").url}"
        role = "prefill"
        [[worker]]
        name = "cannot"
        engine = "{rig.engine(models=["n"]).url}"
        continuation = "off"
        shard = 2
        [[worker]]
        name = "can"
        engine = "{rig.engine(models=["n"]).url}"
    """)
    rig.spawn("worker", "--config", config).until(lambda: len(status(run)["workers"]) == 3)
    client.submit("hi", model="m")

    ran = run("status")
    assert ran.row("p")[3:5] == ["prefill", "0"]
    assert ran.row("cannot")[3:5] == ["mixed", "2"]
    assert " ".join(ran.row("cannot")).endswith("n (does not continue)")
    assert " ".join(ran.row("can")).endswith("n (continues text+reasoning+json?+token_ids)")
    assert ran.row("n")[1:3] == ["2", "128"]
    assert "a decode worker" in ran.out
    assert [shard["number"] for shard in status(run)["shards"]] == [0, 2]


def test_it_warns_of_jobs_that_fit_nobody_and_of_stranded_ones(rig, client, run):
    engine = rig.engine()
    stranded = client.submit("hi", model="m")
    rig.worker(engine, "--shard", 1)
    client.submit("hi", model="m", requires=["h100"])

    def warned():
        return [line for line in run("status").out.splitlines() if "queued job" in line]

    unfit, elsewhere = sorted(warned(), key=lambda line: "h100" not in line)
    assert unfit.startswith("Warning: No worker fits 1 queued job(s) for m with h100")
    assert elsewhere.endswith("stranded in shard 0. Start a worker with --shard 0.")
    rig.worker(engine)
    stranded.result()
    assert warned() == [unfit]


@pytest.mark.standalone
def test_it_warns_of_each_risky_redis_setting_and_of_nothing_else(rig, run, monkeypatch):
    redis = rig.use(RedisServer, *AOF).client
    monkeypatch.setenv("FABRIC_REDIS_URL", rig.url)
    assert status(run)["warnings"] == []

    redis.set("ballast", b"x" * 20_000_000)
    for name, risky, safe, says in [
        ("maxmemory-policy", "allkeys-lru", "noeviction", "allkeys-lru"),
        ("maxmemory", 20_000_000, 0, "is full"),
        ("appendonly", "no", "yes", "persistence"),
    ]:
        redis.config_set(name, risky)
        [warning] = status(run)["warnings"]
        assert says in warning and says in run("status").out.partition("Warning: ")[2]
        redis.config_set(name, safe)


@pytest.mark.parametrize(("used", "limit", "warnings"), [(79, 100, 0), (80, 100, 1), (80, 0, 0)])
def test_the_memory_warning_comes_before_the_limit(used, limit, warnings):
    shard = ShardStatus(number=0, settings=ShardSettings(), pools=(), used_memory=used, max_memory=limit)
    assert len(list(server_warnings(shard))) == warnings


def test_names_stay_text_in_every_view(rig, client, run):
    rig.worker(rig.engine(), "--name", HOSTILE, "--model", f"{HOSTILE}=m", "--capability", HOSTILE)
    done = client.submit("hi", model=HOSTILE, tenant=HOSTILE)
    done.result()
    cancelled = client.submit("hi", model=HOSTILE, requires=["other"])
    cancelled.cancel(reason=HOSTILE)
    client.submit("hi", model=HOSTILE, requires=[HOSTILE + "!"])

    views = [["status"], ["jobs", "list"], ["jobs", "show", done.id], ["jobs", "show", cancelled.id]]
    for args in [*views, ["top", "--interval", 0.05], ["drain", HOSTILE]]:
        out = run(*args).out
        assert ESCAPED in out and out.replace("\n", "").isprintable()
    for args in views:
        out = run(*args, "--json").out
        assert out.isascii() and json.dumps(HOSTILE) in out
    assert ESCAPED in run("drain", "nobody").mistake

    narrow = rig.cli("status", env={"PYTHONIOENCODING": "ascii"})
    assert narrow.returncode == 0 and "[bold]" in narrow.stdout
