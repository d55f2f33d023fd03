"""Merges the shards' statuses into one snapshot of the fleet, with warnings."""

import asyncio
import collections
from collections.abc import Container, Iterable, Iterator, Sequence

from fabric.bus import Bus, admin
from fabric.errors import BusUnavailable
from fabric.fleet import Fleet, ModelStatus, ShardStatus, WorkerStatus, find_model

_NEARLY_FULL = 0.8


async def take_snapshot(bus: Bus, numbers: Sequence[int], known: Iterable[str]) -> Fleet:
    """Raises only if no shard answers."""
    replies = await asyncio.gather(*(admin.snapshot(bus.shard(n)) for n in numbers), return_exceptions=True)
    shards: list[ShardStatus] = []
    workers: list[WorkerStatus] = []
    warnings: list[str] = []
    for number, reply in zip(numbers, replies, strict=True):
        if not isinstance(reply, BaseException):
            shards.append(reply[0])
            workers += reply[1]
        elif isinstance(reply, BusUnavailable) and len(warnings) + 1 < len(numbers):
            warnings.append(f"Shard {number} does not answer. {reply}")
        else:
            raise reply
    warnings += [
        warning for shard in shards for warning in server_warnings(shard, bus.address.accepted_risks)
    ]
    warnings += _mixed_weights(workers)
    warnings += _stranded(shards, workers)
    return Fleet(
        workers=tuple(sorted(workers, key=lambda worker: (worker.name, worker.id))),
        models=_models(known, shards, workers),
        shards=tuple(shards),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _models(
    known: Iterable[str], shards: list[ShardStatus], workers: list[WorkerStatus]
) -> tuple[ModelStatus, ...]:
    counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    names = {*known, *(model for worker in workers for model in worker.models)}
    for pool in (pool for shard in shards for pool in shard.pools):
        counts[find_model(pool.model, names) or pool.model].update(queued=pool.queued, running=pool.running)
    for worker in workers:
        if worker.state == "ready":
            for model in worker.models - worker.out_of_service.keys():
                counts[model].update(workers=1, capacity=0 if worker.role == "prefill" else worker.capacity)
    fields = ("queued", "running", "workers", "capacity")
    return tuple(
        ModelStatus(name=name, **{field: counts[name][field] for field in fields})
        for name in sorted({*names, *counts})
    )


def server_warnings(shard: ShardStatus, accepted: Container[str] = ()) -> Iterator[str]:
    """What is risky about the Redis that holds a shard, less the risks that its URL accepts."""
    if shard.used_memory is None and "no-info" not in accepted:
        yield (
            "Redis does not allow INFO, so its eviction policy, persistence and memory cannot be checked."
            " Allow +info, or add accept=no-info to the URL's options."
        )
    if warning := eviction_warning(shard):
        yield warning
    if shard.append_only is False and "no-aof" not in accepted:
        yield (
            "Redis has no AOF persistence, so a restart loses unfinished jobs."
            " Set appendonly to yes, or add accept=no-aof to the URL's options."
        )
    if warning := full_warning(shard):
        yield warning
    elif shard.used_memory and shard.max_memory and shard.used_memory >= _NEARLY_FULL * shard.max_memory:
        yield (
            f"Redis's memory is nearly full ({shard.used_memory / shard.max_memory:.0%} of maxmemory)."
            " At the limit, new jobs are refused."
        )


def full_warning(shard: ShardStatus) -> str | None:
    if not (shard.used_memory and shard.max_memory and shard.used_memory >= shard.max_memory):
        return None
    return "Redis's memory is full, so new jobs are refused. Raise maxmemory, or lower the jobs' `keep`."


def eviction_warning(shard: ShardStatus) -> str | None:
    if shard.eviction_policy in (None, "noeviction"):
        return None
    return (
        f"Redis's eviction policy is {shard.eviction_policy}, which loses jobs when memory runs short."
        " Set maxmemory-policy to noeviction."
    )


def _mixed_weights(workers: list[WorkerStatus]) -> Iterator[str]:
    by_model = collections.defaultdict[str, dict[str, str]](dict)  # one worker's name for each set of weights
    for worker in sorted(workers, key=lambda worker: worker.name):
        for model, weights in worker.weights.items():
            if weights and worker.serves(model):
                by_model[model].setdefault(weights, worker.name)
    for model, variants in sorted(by_model.items()):
        if len(variants) > 1:
            examples = ", ".join(f"{weights} on {name}" for weights, name in variants.items())
            yield (
                f"Workers serve {model} with different weights ({examples}), so an answer cannot fail over"
                " between them. If they are the same, say so with `fabric worker --weights`."
            )


def _stranded(shards: list[ShardStatus], workers: list[WorkerStatus]) -> Iterator[str]:
    for shard in shards:
        for pool in shard.pools:
            if pool.queued and not pool.workers:
                needs = f" with {', '.join(pool.requires)}" if pool.requires else ""
                jobs = f"{pool.queued} queued job(s) for {pool.model}{needs} on {pool.route}"
                if any(
                    worker.serves(pool.model, pool.requires) and pool.route in worker.routes
                    for worker in workers
                ):
                    number = shard.number
                    yield f"{jobs} are stranded in shard {number}. Start a worker with --shard {number}."
                else:
                    where = f" in shard {shard.number}" if len(shards) > 1 else ""
                    yield f"No worker fits {jobs}, stranded{where} until one joins."
