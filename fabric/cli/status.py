"""`fabric status`"""

from collections import Counter

from fabric.cli._ask import ask
from fabric.cli._fleet import NO_WORKERS, outages, queues, warnings
from fabric.cli._options import AsJson, GatewayUrls, RedisUrl
from fabric.cli._print import Line, duration, paragraphs, print_json, print_lines, table
from fabric.fleet import Fleet, WorkerStatus
from fabric.protocol.routes import CHAT, COMPLETIONS


def command(as_json: AsJson = False, url: GatewayUrls = None, redis: RedisUrl = None) -> None:
    """Show the workers, models and queues, and any warnings."""
    fleet = ask(url, redis, lambda admin: admin.status())
    if as_json:
        print_json(fleet)
    else:
        print_lines(
            paragraphs(
                _workers(fleet), outages(fleet), _models(fleet), _names(fleet), queues(fleet), warnings(fleet)
            )
        )


def _workers(fleet: Fleet) -> list[Line]:
    names = [worker.name for worker in fleet.workers]
    ambiguous = _served_with_different_weights(fleet)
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
            "VERSION": f"{worker.version}/{worker.script_version}",
            "CAPABILITIES": ", ".join(worker.capabilities),
            "MODELS": ", ".join(_describe(worker, model, model in ambiguous) for model in worker.models),
        }
        for worker in fleet.workers
    ]
    return table(rows) or [NO_WORKERS]


def _served_with_different_weights(fleet: Fleet) -> set[str]:
    served = {pair for worker in fleet.workers for pair in worker.weights.items()}
    return {model for model, count in Counter(model for model, _ in served).items() if count > 1}


def _describe(worker: WorkerStatus, model: str, with_weights: bool) -> str:
    """The model's name, and what partial answers of it the worker's engine can resume."""
    notes = [_resumes(worker, model) or _continues(worker, model)]
    if with_weights and model in worker.weights:
        notes.append(f"weights {worker.weights[model]}")
    return f"{model} ({'; '.join(filter(None, notes))})" if any(notes) else model


def _resumes(worker: WorkerStatus, model: str) -> str:
    """Such as `continues text+reasoning+json?`, where `?` marks a best effort."""
    kinds = [
        kind if support == "yes" else f"{kind}?"
        for kind, support in worker.resumes.get(model, {}).items()
        if support in ("yes", "best-effort") and kind != "media"
    ]
    return f"continues {'+'.join(kinds)}" if kinds else ""


def _continues(worker: WorkerStatus, model: str) -> str:
    """For a worker that lists nothing that it resumes, as one of release 0.1.0 never does."""
    by_route = worker.continuation.get(model, {})
    chat, completions = by_route.get(CHAT), by_route.get(COMPLETIONS)
    if chat == "yes":
        return "continues"
    if chat == "no":
        return "continues completions only" if completions == "yes" else "does not continue"
    return "continuation unknown" if chat else ""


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


def _names(fleet: Fleet) -> list[Line]:
    return table(
        [
            {"NAME": name, "WORKERS": len(fleet.workers_for(name)), "MODELS": ", ".join(models)}
            for name, models in fleet.names.items()
        ]
    )
