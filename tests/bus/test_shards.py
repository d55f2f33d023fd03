"""Several shards, on a real Cluster."""

import collections

import pytest
import redis.asyncio

import fabric
from fabric.bus import catalog
from fabric.bus.keys import shard_of, shard_tag, slot_of
from tests.support import until
from tests.support.servers import AOF
from tests.support.topologies import Cluster


@pytest.mark.parametrize("nodes", [2, 3, 4, 5, 8, 16])
@pytest.mark.parametrize("each", [1, 4, 16])
def test_shards_spread_over_any_number_of_nodes(nodes, each):
    held = collections.Counter(slot_of(shard_tag(n)) * nodes // 16384 for n in range(nodes * each))
    assert max(held.values()) <= each + (nodes > 4 or each > 1) + each // 16


def shards_used(client, count=40, **options):
    return {
        shard_of(result.job_id)
        for result in (client.generate("hi", max_tokens=1, **options) for _ in range(count))
    }


def test_clients_find_a_new_shard_and_leave_an_empty_one(rig):
    cluster = rig.use(Cluster, replicas=False)
    engine = rig.engine()
    rig.worker(engine)
    with fabric.Client(rig.url) as client:
        assert shards_used(client) == {0}
        early = [client.submit("hi", idempotency_key=f"key {i}").id for i in range(10)]
        rig.worker(engine, "--shard", 1)
        last = rig.worker(engine, "--shard", 2, "--capability", "gpu")
        until(lambda: shards_used(client) == {0, 1, 2})
        assert len({cluster.primary(shard_tag(n)).port for n in range(3)}) == 3
        assert len(shards_used(client, session="s")) == 1
        assert shards_used(client, requires=["gpu"]) == {2}
        assert [client.submit("hi", idempotency_key=f"key {i}").id for i in range(10)] == early

        last.terminate()
        assert last.wait() == 0
        assert [worker.shard for worker in client.workers()] == [0, 1]
        assert shards_used(client) == {0, 1}


def test_status_warns_of_jobs_stranded_in_a_shard(rig):
    engine = rig.engine()
    leaving = rig.worker(engine, "--shard", 3)
    leaving.terminate()
    leaving.wait()
    with fabric.Client(rig.url) as client:
        job = client.submit("hi", model="m")
        rig.worker(engine)
        assert any("stranded in shard 3" in warning for warning in rig.fleet().warnings)
        rig.worker(engine, "--shard", 3)
        assert job.result().attempts == 1


async def test_a_cluster_client_is_borrowed_and_a_plain_url_is_put_right(rig):
    cluster = rig.use(Cluster, replicas=False)
    rig.worker(rig.engine())
    other = cluster.primary(shard_tag(1)).port
    async with (
        redis.asyncio.RedisCluster(host="127.0.0.1", port=other) as own,
        fabric.AsyncClient(own) as client,
    ):
        assert (await client.generate("hi")).attempts == 1
    async with fabric.AsyncClient(f"redis://127.0.0.1:{other}") as client:
        with pytest.raises(fabric.BusUnavailable, match=r"redis\+cluster://"):
            await client.workers()


def test_an_idempotency_key_is_not_guessed_at_while_a_shard_is_down(rig):
    cluster, engine = rig.use(Cluster, *AOF, replicas=False), rig.engine()
    rig.worker(engine, "--shard", 1)
    with fabric.Client(f"{rig.url}?patience=0.2") as client:
        until(client.workers)
        first = client.submit("hi", idempotency_key="in shard 1")
        first.result()
        rig.worker(engine)
        keys = (f"key {number}" for number in range(100))
        until(lambda: len(client.workers()) == 2)
        reachable = next(key for key in keys if shard_of(client.submit("hi", idempotency_key=key).id) == 0)

        (down := cluster.primary(shard_tag(1))).kill()
        until(lambda: len(client.workers()) == 1)
        with pytest.raises(fabric.BusUnavailable):
            client.submit("hi", idempotency_key="in shard 1")
        assert shard_of(client.submit("hi", idempotency_key=reachable).id) == 0
        assert shards_used(client, 3) == {0}

        down.start()
        cluster.settle()
        assert client.submit("hi", idempotency_key="in shard 1").id == first.id


async def test_a_shard_that_a_worker_joins_while_it_is_being_retired_stays_listed(stage, monkeypatch):
    bus = stage.session.bus
    await bus.announce(1)
    call = stage.shard.pool.call

    async def join_first(command, *arguments, **options):
        if command == "SMOVE":
            await bus.shard(1).pool.call("HSET", bus.shard(1).key("workers"), "new", "{}")
        return await call(command, *arguments, **options)

    monkeypatch.setattr(stage.shard.pool, "call", join_first)
    await catalog.unlist_if_retired(bus, 1)
    assert (await catalog.read(stage.shard)).shards == [1]
    await bus.shard(1).pool.call("DEL", bus.shard(1).key("workers"))
