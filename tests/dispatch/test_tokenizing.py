"""Jobs that run only an engine's tokenizer."""

from fabric.protocol.routes import TOKENIZE


async def test_four_run_beside_a_full_workers_jobs_and_take_no_slot_from_them(stage):
    worker = await stage.worker()
    first, second = await stage.submit(preemptible=True), await stage.submit()
    counts = [await stage.submit(route=TOKENIZE, priority=1) for _ in range(5)]
    assert set(await worker.jobs()) == {first, *counts[:4]}
    await worker.end(counts[0])
    await worker.end(first)
    assert set(await worker.jobs()) == {second, *counts[1:]}


async def test_a_worker_without_the_route_passes_them_on_and_stays_in_service(stage):
    workers = {name: await stage.worker(name) for name in "ab"}
    for _ in range(12):
        job = await stage.submit(route=TOKENIZE)
        await workers[await stage.where(job)].end(job, "not_found")
        await workers[await stage.where(job)].end(job)
    assert [worker.state for worker in (await stage.session.fleet()).workers] == ["ready", "ready"]


async def test_they_do_not_bring_an_ejected_model_back(stage):
    worker = await stage.worker()
    await worker.end(await stage.submit(), "denied")
    await worker.end(await stage.submit(route=TOKENIZE))
    assert list((await stage.session.fleet()).workers[0].out_of_service) == ["m"]
