"""The parts of the fleet's picture that `status` and `top` both show."""

from datetime import datetime

from fabric.cli._print import Line, table
from fabric.fleet import Fleet, PoolStatus

NO_WORKERS = Line("No worker is alive. Start one with `fabric worker --engine URL`.")


def queues(fleet: Fleet) -> list[Line]:
    return table(
        [
            {
                "QUEUE": pool.model,
                "ROUTE": pool.route,
                "REQUIRES": ", ".join(pool.requires),
                "SHARD": shard.number if fleet.shards[1:] else None,
                "QUEUED": pool.queued,
                "WAITING FOR": _waiting_for(fleet, shard.number, pool),
            }
            for shard in fleet.shards
            for pool in shard.pools
            if pool.queued
        ]
    )


def outages(fleet: Fleet) -> list[Line]:
    return table(
        [
            {
                "OUT OF SERVICE": model,
                "ON": worker.name,
                "SINCE": datetime.fromtimestamp(outage.since).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
                "WHY": outage.reason,
            }
            for worker in fleet.workers
            for model, outage in worker.out_of_service.items()
        ]
    )


def warnings(fleet: Fleet) -> list[Line]:
    return [Line(f"Warning: {warning}", color="yellow") for warning in fleet.warnings]


def _waiting_for(fleet: Fleet, shard: int, pool: PoolStatus) -> str:
    if not pool.workers:
        return "a worker that fits"
    roles = {
        worker.role
        for worker in fleet.workers
        if worker.shard == shard and worker.serves(pool.model, pool.requires) and pool.route in worker.routes
    }
    if not roles:
        return "a worker that is ready"
    if roles in ({"prefill"}, {"decode"}):
        return f"a {'decode' if 'prefill' in roles else 'prefill'} worker"
    return "a free slot"
