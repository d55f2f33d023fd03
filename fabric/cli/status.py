"""`fabric status`"""

from fabric.cli._ask import ask
from fabric.cli._fleet import NO_WORKERS, queues, warnings
from fabric.cli._options import AsJson, RedisUrl
from fabric.cli._print import Line, duration, paragraphs, print_json, print_lines, table
from fabric.fleet import Fleet, WorkerStatus
from fabric.protocol.routes import CHAT, COMPLETIONS


def command(as_json: AsJson = False, redis: RedisUrl = None) -> None:
    """Show the workers, models and queues, and what will bite."""
    fleet = ask(redis, lambda caller: caller.fleet())
    if as_json:
        print_json(fleet)
    else:
        print_lines(paragraphs(_workers(fleet), _models(fleet), queues(fleet), warnings(fleet)))


def _workers(fleet: Fleet) -> list[Line]:
    names = [worker.name for worker in fleet.workers]
    rows = [
        {
            "WORKER": worker.name,
            "ID": worker.id if len(set(names)) < len(names) else None,
            "STATE": worker.state,
            "ENGINE": worker.provider,
            "ROLE": worker.role,
            "SHARD": worker.shard,
            "LOAD": f"{worker.running}/{worker.capacity}",
            "SUCCEEDED": worker.succeeded,
            "FAILED": worker.failed,
            "MEAN": duration(worker.mean_seconds) if worker.succeeded or worker.failed else None,
            "CAPABILITIES": ", ".join(worker.capabilities),
            "MODELS": ", ".join(_offer(worker, model) for model in worker.models),
        }
        for worker in fleet.workers
    ]
    return table(rows) or [NO_WORKERS]


def _offer(worker: WorkerStatus, model: str) -> str:
    """The model, and whether the engine goes on from half an answer of it."""
    answers = worker.continuation.get(model, {})
    chat, completions = answers.get(CHAT), answers.get(COMPLETIONS)
    if chat == "yes":
        return f"{model} (continues)"
    if chat == "no":
        return f"{model} ({'continues completions only' if completions == 'yes' else 'does not continue'})"
    return f"{model} (continuation unknown)" if chat else model


def _models(fleet: Fleet) -> list[Line]:
    return table(
        [
            {
                "MODEL": model.name,
                "WORKERS": model.workers,
                "SLOTS": model.capacity,
                "RUNNING": model.running,
                "QUEUED": model.queued,
            }
            for model in fleet.models
        ]
    )
