"""A batch ends with one line for each request, whatever happens to its gateways, its Redis or its store."""

import shutil

import obstore
import openai
import pytest

from fabric.bus.schema.files import Progress
from fabric.gateway.batches.breaker import FAILURES_IN_A_ROW
from tests.batch_api.users import (
    Store,
    assert_all_answered,
    client,
    codes,
    completed,
    ended,
    hold,
    request,
    requests,
    results,
    rewrite,
    start,
    upload,
    waiting,
)
from tests.support import until
from tests.support.servers import AOF, RedisServer

WINDOW = 8
ONE_ATTEMPT = {"X-Fabric-Max-Attempts": "1"}
LAST = request(99, "wait 99", model="slow")


def serve(rig, model="m", pace=0):
    engine = rig.engine(models=[model], slots=WINDOW // 2, pace=pace)
    rig.worker(engine, "--capacity", WINDOW // 2)
    return engine


def stalled(api, engine, count=100):
    """A batch whose first 30 requests are saved, and whose engine stands still on the next."""
    hold(engine)
    batch = completed(api, start(api, requests(count, held=range(30, count))), 30)
    until(lambda: engine.stats().held == WINDOW // 2)
    return batch


def test_through_a_killed_gateway_no_work_is_repeated(rig, store):
    engine, first = serve(rig, pace=0.005), store.gateway()
    batch = completed(first.api, start(first.api, requests(300)), 30)
    api = store.gateway().api
    first.kill()
    assert_all_answered(api, batch, 300)
    assert engine.stats().requests == 300


@pytest.mark.standalone
def test_through_a_restart_of_redis_and_then_of_the_gateway(rig, store):
    redis = rig.use(RedisServer, *AOF)
    engine, gateway = serve(rig), store.gateway()
    batch = stalled(gateway.api, engine)
    redis.kill()
    engine.release()
    redis.start()
    gateway.kill()
    rewrite(rig, batch.id, lease_until=0)
    assert_all_answered(store.gateway().api, batch, 100)
    assert engine.stats().requests <= 100 + WINDOW


@pytest.mark.standalone
@pytest.mark.parametrize("comes_back", ["whole", "behind", "empty"])
def test_through_a_restart_of_redis(rig, folder, comes_back):
    redis = rig.use(RedisServer, *(AOF if comes_back == "whole" else ()))
    engine, slow, api = serve(rig), serve(rig, "slow"), folder.gateway().api
    hold(engine)
    hold(slow)
    batch = completed(api, start(api, [*requests(99, held=range(30, 99)), LAST]), 30)
    if comes_back == "behind":
        redis.client.save()
    engine.release()
    completed(api, batch, 99)
    redis.kill()
    redis.start()
    slow.release()
    until(lambda: redis.client.keys(f"*{batch.id}"))
    assert_all_answered(api.with_options(max_retries=9), batch, 100)
    assert engine.stats().requests <= 99 + 2 * WINDOW  # the window of both engines


def test_a_frozen_gateway_that_wakes_after_another_took_over_changes_nothing(rig, store):
    engine, slow, frozen = serve(rig), serve(rig, "slow"), store.gateway()
    hold(engine)
    hold(slow)
    batch = completed(frozen.api, start(frozen.api, [*requests(99, held=range(30, 99)), LAST]), 30)
    frozen.freeze()
    engine.release()
    completed(store.gateway().api, batch, 99)
    frozen.thaw()
    frozen.until(lambda: "lost the lease" in frozen.log)
    slow.release()
    assert_all_answered(frozen.api, batch, 100)
    assert (engine.stats().requests, slow.stats().requests) == (99, 1)
    assert "Traceback" not in frozen.log


def test_a_gateway_that_stops_hands_its_batch_over(rig, folder):
    engine, first = serve(rig), folder.gateway()
    batch = stalled(first.api, engine)
    first.terminate()
    assert first.wait() == 0
    assert rewrite(rig, batch.id).lease == ""
    engine.release()
    assert_all_answered(folder.gateway("--processes", 2).api, batch, 100)
    assert engine.stats().requests == 100


@pytest.mark.parametrize("finished", [0, WINDOW])
def test_a_cancel_stops_the_jobs_of_a_dead_gateway_and_keeps_their_answers(rig, folder, finished):
    engine, first = serve(rig), folder.gateway()
    batch = stalled(first.api, engine)
    until(lambda: rig.fleet().models[0].queued == WINDOW // 2)
    first.kill()
    if finished:
        engine.release()
        until(lambda: not any(model.queued or model.running for model in rig.fleet().models))
    rewrite(rig, batch.id, ending="cancelled", lease_until=0)
    api = folder.gateway().api
    output, errors = results(api, ended(api, batch))
    assert (len(output), codes(errors)) == (30 + finished, {"batch_cancelled"})
    until(lambda: not engine.stats().running)


def test_a_gateway_with_another_folder_leaves_the_batch_alone_and_says_what_it_waits_for(rig, folder):
    engine, owner = serve(rig), folder.gateway()
    stranger = Store(rig, name="elsewhere").gateway()
    batch = stalled(owner.api, engine)
    owner.terminate()
    assert waiting(stranger.api, batch, "in their file store (--files) are down").status == "in_progress"
    engine.release()
    assert_all_answered(folder.gateway().api, batch, 100)
    assert "running a batch" not in stranger.log


@pytest.mark.standalone
@pytest.mark.parametrize("first_with", ["filename", "endpoint", "lease", "segments", "output_file"])
def test_a_write_whose_reply_is_lost_counts_once(rig, folder, first_with):
    serve(rig)
    proxy = rig.proxy()
    api = folder.gateway("--redis", proxy.url).api
    lost = proxy.swallow_reply(f'"{first_with}":'.encode())
    assert_all_answered(api, start(api, requests(50)), 50)
    assert lost.is_set()
    assert (len(api.batches.list().data), len(api.files.list().data)) == (1, 2)


@pytest.mark.slow
def test_it_waits_out_an_outage_of_the_store(rig, s3):
    engine, proxy = serve(rig), rig.proxy(s3.port)
    api = Store(rig, s3).gateway(env=s3.env(proxy.port)).api
    batch = stalled(api, engine)
    proxy.cut(refuse=True)
    engine.release()
    waiting(api, batch, "cannot use its file store")
    proxy.mend()
    assert_all_answered(api, batch, 100)
    assert engine.stats().requests == 100


def test_it_waits_while_its_folder_is_not_the_one_that_it_was(rig, folder):
    engine, gateway = serve(rig), folder.gateway()
    batch = stalled(gateway.api, engine)
    gateway.terminate()
    gateway.wait()
    moved = folder.folder.rename(rig.folder / "unmounted")
    gateway = folder.gateway()
    waiting(gateway.api, batch, "--files")
    gateway.kill()
    shutil.rmtree(folder.folder)
    moved.rename(folder.folder)
    engine.release()
    assert_all_answered(folder.gateway().api, batch, 100)


@pytest.mark.parametrize("meanwhile", ["absent", "empty", "another store"])
def test_nothing_is_written_while_its_folder_is_away(rig, folder, meanwhile):
    engine, api = serve(rig), folder.gateway().api
    batch = stalled(api, engine)
    moved = folder.folder.rename(rig.folder / "unmounted")
    if meanwhile != "absent":
        folder.folder.mkdir()
    if meanwhile == "another store":
        (folder.folder / "store-id").write_text("another")
    before = list(rig.folder.glob("files/**/*")), folder.folder.exists()
    engine.release()
    waiting(api, batch, "is missing, or is not the one")
    for call in (lambda: upload(api, b"x"), lambda: api.files.content(batch.input_file_id)):
        with pytest.raises(openai.InternalServerError, match=r"503.*restart the gateway"):
            call()
    assert (list(rig.folder.glob("files/**/*")), folder.folder.exists()) == before
    shutil.rmtree(folder.folder, ignore_errors=True)
    moved.rename(folder.folder)
    assert_all_answered(api, batch, 100)
    assert engine.stats().requests == 100


@pytest.mark.parametrize("lost", ["input", "output"])
def test_it_fails_and_names_the_cause_if_its_bytes_are_gone(rig, folder, lost):
    engine, gateway = serve(rig), folder.gateway()
    batch = stalled(gateway.api, engine)
    gateway.terminate()
    gateway.wait()
    victim = batch.input_file_id if lost == "input" else batch.id
    obstore.delete(folder.objects, [path for path in folder.paths() if victim in path])
    api = client(rig, folder.gateway().url)
    batch = ended(api, batch)
    assert (batch.status, [error.code for error in batch.errors.data]) == ("failed", ["file_lost"])
    kept = api.files.content(batch.output_file_id).text.splitlines() if batch.output_file_id else []
    assert len(kept) == (30 if lost == "input" else 0)
    until(lambda: not any(model.queued or model.running for model in rig.fleet().models))


@pytest.mark.standalone
def test_a_batch_that_redis_discarded_while_no_gateway_was_up_is_due_no_more(rig, folder):
    engine, gateway, redis = serve(rig), folder.gateway(), rig.redis.client
    batch = stalled(gateway.api, engine)
    gateway.terminate()
    gateway.wait()
    rewrite(rig, batch.id, ending="cancelled", discard_at=1)
    assert redis.keys("*:batch-tenants:*")
    folder.gateway()
    until(lambda: not any(redis.keys(f"*:{index}:*") for index in ("batch-tenants", "leases", "endings")))


@pytest.mark.parametrize("lost", ["start", "parts"])
def test_writes_that_redis_loses_from_its_record_are_made_again(rig, folder, lost):
    engine, gateway = serve(rig), folder.gateway()
    batch = stalled(gateway.api, engine)
    older = {"progress": Progress()} if lost == "parts" else {"started": None, "total": 0, "models": {}}
    gateway.freeze()
    rewrite(rig, batch.id, lease_until=rewrite(rig, batch.id).lease_until - 2, **older)
    gateway.thaw()
    completed(gateway.api, batch, 30)
    engine.release()
    assert_all_answered(gateway.api, batch, 100)
    assert engine.stats().requests == 100


def test_its_jobs_outlast_its_gateway_whatever_their_options_say(rig, folder):
    engine, first = serve(rig), folder.gateway()
    options = {"X-Fabric-Keep": "0", "X-Fabric-Linger": "0.001", "X-Fabric-Replicas": "16"}
    batch = stalled(first.api.with_options(default_headers=options), engine)
    first.kill()
    engine.release()
    until(lambda: not any(model.queued or model.running for model in rig.fleet().models))
    rewrite(rig, batch.id, lease_until=0)
    assert_all_answered(folder.gateway().api, batch, 100)
    assert engine.stats().requests == 100


@pytest.mark.parametrize("status", [503, 429])
def test_an_outage_of_the_engines_costs_few_lines(rig, folder, status):
    engine, api = serve(rig), folder.gateway().api
    engine.inject("status", status=status, times=None)
    batch = start(api.with_options(default_headers=ONE_ATTEMPT), requests(200))
    waiting(api, batch, f"in a row, the last with status {status}")
    until(lambda: engine.stats().requests >= WINDOW + FAILURES_IN_A_ROW + 2)
    engine.clear()
    batch = ended(api, batch)
    output, errors = results(api, batch)
    assert (batch.status, len(output) + len(errors)) == ("completed", 200)
    assert len(errors) < FAILURES_IN_A_ROW


def test_a_line_that_fails_alone_and_lines_that_are_refused_run_once(rig, folder):
    engine, api = serve(rig), folder.gateway().api.with_options(default_headers=ONE_ATTEMPT)
    engine.inject("status", status=500, when="break", times=None)
    engine.inject("status", status=400, when="refuse", times=None)
    lines = [*requests(20), *(request(n, "refuse") for n in range(20, 40)), request(40, "break")]
    output, errors = results(api, ended(api, start(api, lines)))
    assert (len(output), errors["r40"]["response"]["status_code"], engine.stats().requests) == (20, 500, 41)


def test_a_batch_whose_every_line_fails_ends_within_its_window(rig, folder):
    engine, gateway = serve(rig), folder.gateway()
    api = gateway.api.with_options(default_headers=ONE_ATTEMPT)
    engine.inject("status", status=500, times=None)
    batch = waiting(api, start(api, requests(30)), "in a row")
    gateway.terminate()
    gateway.wait()
    # A window of 4 s, all of it still far ahead.
    rewrite(rig, batch.id, created=rewrite(rig, batch.id).expires - 4)
    api = folder.gateway().api
    batch = ended(api, batch)
    _, errors = results(api, batch)
    assert (batch.status, len(errors), codes(errors)) == ("completed", 30, {"engine_error"})
