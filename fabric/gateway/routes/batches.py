"""The /v1/batches routes, as OpenAI's API has them. The work is done in gateway/batches/."""

import hashlib
import re
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from fabric.bus.file_index import Change, is_id, new_id
from fabric.bus.schema.files import BatchRecord, FileRecord, IdempotencyRecord
from fabric.errors import InvalidRequest
from fabric.gateway import body, parsing
from fabric.gateway.auth import GRANT, Grant
from fabric.gateway.batches.view import BatchObject, describe
from fabric.gateway.errors import GatewayError, RateLimited
from fabric.gateway.files.service import DAY, MAX_WINDOW, WIND_DOWN, FileService, ObjectNotFound
from fabric.gateway.files.store import folder_for
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.openapi import operation
from fabric.gateway.responses import json_response
from fabric.gateway.routes.files import file_lifetime
from fabric.gateway.routes.listing import ObjectList, bad_parameter, parameters, read_page, tenant_of
from fabric.protocol import routes

BATCH_PREFIX = "batch_"
MAX_BATCHES = 1000
"""For each tenant. The oldest makes room for a new one, if it has ended."""
MAX_READERS = 100
"""The unfinished batches of one file."""

_ENDPOINTS = [route for route in routes.STANDARD if route not in (routes.TRANSCRIPTIONS, routes.TRANSLATIONS)]
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY}
_MAX_BODY = 64 << 10
_IDEMPOTENCY_LIFETIME = DAY

Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class ExpiresAfter(Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=1)]


class NewBatch(Struct):
    input_file_id: str
    endpoint: str
    completion_window: Annotated[str, Meta(description="Such as 24h, 7d or 90s")] = "24h"
    metadata: Annotated[Metadata, Meta(max_length=16)] | None = None
    output_expires_after: ExpiresAfter | None = None


class BatchQuery(Struct):
    after: Annotated[str, Meta(pattern=r"^(batch_[0-9a-f]{32})?$")] = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class BatchEnded(GatewayError):
    status, code = 409, "batch_ended"


class BatchRoutes:
    def __init__(self, files: FileService, limits: TenantLimits, wake_scheduler: Callable[[], None]) -> None:
        self._files, self._index, self._limits = files, files.index, limits
        self._wake_scheduler = wake_scheduler

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/batches", self.create, expect_handler=body.defer_continue),
            web.get("/v1/batches", self.index, allow_head=False),
            web.get("/v1/batches/{id}", self.show, allow_head=False),
            web.post("/v1/batches/{id}/cancel", self.cancel),
        ]

    @operation(body=NewBatch, reply=BatchObject)
    async def create(self, request: web.Request) -> web.Response:
        """Creates a batch from an uploaded file.

        `X-Fabric-` headers set the options of its jobs. A repeat with the same `Idempotency-Key` gets the
        same batch.
        """
        grant, options = request[GRANT], parsing.parse_headers(request.headers).job_options
        tenant = grant.options(options, True).tenant  # which also checks them against the key's limits
        idempotency_key = options.pop("idempotency_key", None)
        with Reservation(self._limits, grant.tenant) as reservation:
            asked = _parse(await body.read(request, _MAX_BODY, reservation))
            while not (batch := await self._try_create(asked, grant, tenant, options, idempotency_key)):
                pass
        self._wake_scheduler()
        return json_response(batch)

    @operation(query=BatchQuery, reply=ObjectList[BatchObject])
    async def index(self, request: web.Request) -> web.Response:
        """Lists the tenant's batches, the newest first."""
        query, tenant = parameters(request.query, BatchQuery), tenant_of(request)
        with Reservation(self._limits, request[GRANT].tenant):
            page = await read_page(
                self._index, "batches", BatchRecord, tenant, describe, after=query.after, limit=query.limit
            )
        return json_response(page)

    @operation(reply=BatchObject)
    async def show(self, request: web.Request) -> web.Response:
        """Describes a batch."""
        return json_response(describe(*await self._find(tenant_of(request), request.match_info["id"])))

    @operation(reply=BatchObject)
    async def cancel(self, request: web.Request) -> web.Response:
        """Cancels a batch. The requests that have ended stay in its files."""

        def cancel(batch: BatchRecord, now: float) -> BatchRecord:
            return batch if batch.ending else replace(batch, ending="cancelled", cancelling=now)

        batch, now = await self._find(tenant_of(request), request.match_info["id"])
        batch = await self._index.update(BatchRecord, batch.id, cancel) or batch
        if batch.ending != "cancelled":
            raise BatchEnded(f"This batch cannot be cancelled: it is {describe(batch, now).status}")
        self._wake_scheduler()
        return json_response(describe(batch, now))

    async def _find(self, tenant: str, id: str) -> tuple[BatchRecord, float]:
        if is_id(id, BATCH_PREFIX):
            batch, now, _ = await self._index.read(BatchRecord, id)
            if batch and batch.tenant == tenant:
                return batch, now
        raise ObjectNotFound(f"There is no batch {id!r:.80}")

    async def _try_create(
        self, asked: NewBatch, grant: Grant, tenant: str, options: dict[str, str], idempotency_key: str | None
    ) -> BatchObject | None:
        """None if a record that it depends on changed meanwhile."""
        receipt_id, digest = f"once-{_hash(tenant, idempotency_key)}", _hash(asked, options)
        receipt, _, stored_receipt = await self._index.read(IdempotencyRecord, receipt_id)
        if receipt:
            earlier, now, _ = await self._index.read(BatchRecord, receipt.batch)
            if earlier and receipt.digest != digest:
                raise InvalidRequest("That idempotency key stands for a different batch. Use a new key")
            if earlier:
                return describe(earlier, now)

        file, now, stored = await self._files.find(tenant, asked.input_file_id)
        if file.purpose != "batch":
            raise InvalidRequest(f"The input file's purpose must be 'batch', not {file.purpose!r}")
        await self._files.check_quota(tenant)
        await self._files.check_count(tenant)  # its output is never refused
        await self._make_room(tenant)
        batch = replace(
            self._new_batch(asked, file, now),
            options=options,
            key=(grant.key.name, grant.key.created) if grant.key else None,
            receipt=receipt_id if idempotency_key else None,
        )
        file = replace(file, readers=(*await self._unfinished_readers(file), batch.id))
        changes = [Change(batch.id, b"", batch), Change(file.id, stored, file)]
        if idempotency_key:
            until = now + _IDEMPOTENCY_LIFETIME
            receipt = IdempotencyRecord(
                id=receipt_id, tenant=tenant, created=now, discard_at=until, batch=batch.id, digest=digest
            )
            changes.append(Change(receipt_id, stored_receipt, receipt))
        # If the call's reply was lost, the batch may have begun before the call was repeated.
        written = await self._index.write(tenant, file.store, *changes)
        return (
            describe(batch, now)
            if written or (await self._index.read(BatchRecord, batch.id)).record
            else None
        )

    def _new_batch(self, asked: NewBatch, file: FileRecord, now: float) -> BatchRecord:
        id, expires = new_id(BATCH_PREFIX, now), now + _seconds(asked.completion_window)
        output_lifetime = asked.output_expires_after.seconds if asked.output_expires_after else None
        return BatchRecord(
            id=id,
            tenant=file.tenant,
            created=now,
            discard_at=expires + WIND_DOWN,
            store=file.store,
            endpoint=asked.endpoint,
            completion_window=asked.completion_window,
            expires=expires,
            metadata=asked.metadata,
            input_file=file.id,
            input=file.blob,
            folder=folder_for(id, expires + WIND_DOWN),
            output_lifetime=file_lifetime(output_lifetime, self._files.settings.file_expiry),
            lease_until=now,
        )

    async def _unfinished_readers(self, file: FileRecord) -> list[str]:
        batches = await self._index.read_all(BatchRecord, file.readers)
        unfinished = [batch.id for batch, *_ in batches if batch and not batch.ended]
        if len(unfinished) >= MAX_READERS:
            raise RateLimited(f"This file is the input of {MAX_READERS} unfinished batches. Wait for one", 60)
        return unfinished

    async def _make_room(self, tenant: str) -> None:
        if await self._index.count("batches", tenant) < MAX_BATCHES:
            return None
        ids = await self._index.ids("batches", tenant, None, newest_first=False)
        for id, (batch, _, stored) in zip(ids, await self._index.read_all(BatchRecord, ids), strict=True):
            if batch is None:
                return await self._index.trim(tenant, id=id)
            if batch.ended and batch.purge_at is None:
                changes = [Change(id, stored, None)]
                receipt, _, stored = await self._index.read(IdempotencyRecord, batch.receipt or "")
                if receipt and receipt.batch == id:
                    changes.append(Change(receipt.id, stored, None))
                if await self._index.write(tenant, batch.store, *changes):
                    return None
        raise RateLimited(f"This tenant has {MAX_BATCHES:,} batches, and the oldest are unfinished", 60)


def _parse(content: bytes) -> NewBatch:
    try:
        asked = msgspec.json.decode(content.decode("utf-8-sig"), type=NewBatch)
    except (ValueError, RecursionError) as error:
        raise bad_parameter(error) from None
    if asked.endpoint not in _ENDPOINTS:
        raise InvalidRequest(f"`endpoint` must be one of: {', '.join(_ENDPOINTS)}")
    return asked


def _seconds(window: str) -> int:
    span = re.fullmatch(r"([0-9]{1,9})([smhd])", window.lower())
    if not (span and 0 < (seconds := int(span[1]) * _UNITS[span[2]]) <= MAX_WINDOW):
        raise InvalidRequest(f"`completion_window` must be like 90s, 24h or 7d, up to {MAX_WINDOW // DAY}d")
    return seconds


def _hash(*values: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(values, order="sorted"), digest_size=16).hexdigest()
