"""Under many streams tokens gather, but a first token and an end do not wait for them."""

import asyncio

from fabric.jobs import AttemptResult, Head
from fabric.worker.attempt import Attempt
from fabric.worker.outbox import Outbox
from tests.support import eventually
from tests.support.stage import Stage


async def test_only_the_middle_of_a_stream_gathers(rig):
    async with Stage(rig.url) as stage:
        worker, job = await stage.worker(), await stage.submit()
        token, _ = await worker.start(job)
        over, countless = [], range(10**9)
        outbox = Outbox(stage.shard, worker.id, over.append, countless, max_delay=3600, pace=lambda: 3600)
        outbox.release()
        running = asyncio.create_task(outbox.run())
        attempt = Attempt(job, token, False, outbox)
        attempt.streamed = True
        attempt.begin(Head(200, "text/plain"))

        with await stage.session.follow(job) as feed:
            attempt.write(b"first", "continue", 1)
            assert (await feed.read()).data == b"first"
            for word in (b" second", b" third"):
                attempt.write(word, "continue", 1)
                await worker.jobs()  # a round trip, in which a flush would have gone
            attempt.end(AttemptResult("done"))
            assert (await feed.read()).data == b" second third"
            assert await feed.read() is None
        await eventually(lambda: over == [attempt])
        assert await stage.shard.pool.call("XLEN", f"{stage.shard.prefix}out:{job}") == 2
        running.cancel()
