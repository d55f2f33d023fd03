"""Turns a request and its options into what Redis stores, with the defaults filled in."""

import hashlib
import math

import msgspec

from fabric.bus.schema import Spec
from fabric.core import affinity
from fabric.jobs import JobOptions, Quota, Request

HOUR = 3600
_NO_LIMIT = 10**9  # to release 0.1.0, every quota has a limit on jobs


def make_spec(
    request: Request,
    model: str,
    options: JobOptions,
    detached: bool,
    label: str,
    quota: Quota | None,
) -> Spec:
    requires = tuple(sorted(set(options.requires)))
    key = options.idempotency_key
    timeout, keep = lifetimes(options, detached)
    queue_timeout = options.queue_timeout or (None if detached else 120)
    return Spec(
        pool=msgspec.json.encode((model, request.route, *requires)).decode(),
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
        idempotency_hash=_hash([options.tenant, key]) if key else None,
        digest=_hash([model.removesuffix(":latest"), request.route], request.body) if key else None,
        quota=quota.name if quota else None,
        quota_limit=(quota.jobs or _NO_LIMIT) if quota else None,
        quota_bytes=quota.bytes if quota else None,
        label=label,
    )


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
