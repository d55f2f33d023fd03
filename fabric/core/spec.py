"""Turns a request and its options into what Redis stores, with the defaults filled in."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fabric.bus.schema import Spec
from fabric.config import Tenant
from fabric.core import affinity
from fabric.jobs import JobOptions, Quota, Request

HOUR = 3600
_NO_LIMIT = 10**9  # to release 0.1.0, every quota has a limit on jobs


class ModelChoice(NamedTuple):
    """Which served models may answer a job that asked for a model name."""

    name: str
    first: str
    models: Sequence[str]
    """All of them, the best first."""
    overflow_after: float | None


def make_spec(
    request: Request,
    model: str,
    options: JobOptions,
    detached: bool,
    label: str,
    quota: Quota | None,
    choice: ModelChoice | None = None,
    tenant: Tenant | None = None,
) -> Spec:
    requires = tuple(sorted(set(options.requires)))
    key = options.idempotency_key
    timeout, keep = lifetimes(options, detached)
    queue_timeout = options.queue_timeout or (None if detached else 120)
    asked = choice.name if choice else model.removesuffix(":latest")
    limited = quota if quota and (quota.jobs or quota.bytes) else None
    spec = Spec(
        pool=_pool(model, request.route, requires),
        model=model,
        route=request.route,
        requires=requires,
        priority=options.priority,
        tenant=options.tenant,
        streamed=request.streamed,
        content_type=request.content_type,
        headers=request.headers,
        body_size=len(request.body),
        detached=detached,
        timeout=_ms(timeout),
        queue_timeout=_ms(queue_timeout) if queue_timeout else None,
        keep=_ms(keep),
        linger=_ms(options.linger) if options.linger else None,
        max_attempts=options.max_attempts,
        hold=options.hold is True,
        streams_calls=options.hold is False,
        preemptible=options.preemptible,
        prefix_hashes=affinity.prefix_hashes(request, model, options),
        session=options.session is not None,
        idempotency_hash=idempotency_hash(options),
        digest=_hash([asked, request.route], request.body) if key else None,
        quota=limited.name if limited else None,
        quota_limit=(limited.jobs or _NO_LIMIT) if limited else None,
        quota_bytes=limited.bytes if limited else None,
        label=label,
        key=quota.name if quota else None,
    )
    if choice:
        pools = tuple(_pool(each, request.route, requires) for each in choice.models)
        overflow_after = _ms(choice.overflow_after) if choice.overflow_after else None
        spec = replace(
            spec, name=choice.name, fallback_pools=pools if pools[1:] else (), overflow_after=overflow_after
        )
    if tenant:
        weight = tenant.weight if tenant.weight > 1 else None
        spec = replace(
            spec,
            weight=weight,
            tenant_jobs=tenant.max_jobs,
            tenant_bytes=tenant.max_bytes,
            tenant_budget=tenant.has_budget,
        )
    return spec


def _pool(model: str, route: str, requires: tuple[str, ...]) -> str:
    return msgspec.json.encode((model, route, *requires)).decode()


def idempotency_hash(options: JobOptions) -> str | None:
    return _hash([options.tenant, options.idempotency_key]) if options.idempotency_key else None


def lifetimes(options: JobOptions, detached: bool) -> tuple[float, float]:
    """A job's `timeout` and `keep`."""
    keep = (HOUR if detached or options.idempotency_key else 0) if options.keep is None else options.keep
    return options.timeout or (24 * HOUR if detached else HOUR), keep


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _hash(names: list[str], body: bytes = b"") -> str:
    digest = hashlib.blake2b(msgspec.json.encode(names), digest_size=16)
    digest.update(body)
    return digest.hexdigest()
