"""The parts of the fleet's picture that `status` and `top` both show."""

from datetime import datetime

from fabric.cli._print import Line, table
from fabric.fleet import Fleet

NO_WORKERS = Line("No worker is alive. Start one with `fabric worker --engine URL`.")


def queues(fleet: Fleet) -> list[Line]:
    return table(
        [
            {
                "QUEUE": queue.model,
                "ROUTE": queue.route,
                "REQUIRES": ", ".join(queue.requires),
                "SHARD": queue.shard if fleet.shards[1:] else None,
                "QUEUED": queue.queued,
                "WAITING FOR": queue.waiting_for,
            }
            for queue in fleet.queues()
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
