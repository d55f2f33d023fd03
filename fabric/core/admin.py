"""All that an operator can see and do. The commands call it directly, or through a gateway's /admin/v1."""

import collections
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict

from fabric.bus import config_store
from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.bus.schema.accounting import AuditEntry
from fabric.config import SECTIONS, FleetConfig, ModelName, Price, Tenant, parse
from fabric.core import reports
from fabric.core.endpoints import changes_to, endpoint
from fabric.core.inbox import not_found
from fabric.core.job_search import JobFilter
from fabric.core.operator import Operator
from fabric.core.overview import Overview, Sampler
from fabric.core.reports import Spent, UsageFilter, UsageRow
from fabric.core.session import Session
from fabric.errors import InvalidRequest, JobNotFound
from fabric.fleet import Fleet, ShardSettings
from fabric.jobs import JobStatus

Settings = dict[str, Any]
Changes = list[AuditEntry]


class Reason(Struct, forbid_unknown_fields=True):
    reason: str = ""
    """What the readers of a cancelled job are told."""


class NewJob(Struct):
    id: str


class TenantJobs(Struct):
    tenant: str
    cancelled: int
    deleted: int


class ModelSummary(Struct, kw_only=True):
    """A served model, a model name, or both."""

    name: str
    served: bool
    workers: int
    to: dict[str, float]
    fallback: tuple[str, ...]
    overflow_after: float | None
    price: Price | None


class KeyInfo(ApiKey, frozen=True, kw_only=True):
    """A key's settings. `spent` is null unless it has a budget."""

    last_used: float | None
    spent: Spent | None


class Secret(Struct):
    """A key's secret, which cannot be had again."""

    secret: str


class Rotation(Struct, forbid_unknown_fields=True):
    overlap: float = 0
    """Seconds for which the old secret still works."""


class TenantInfo(Tenant, frozen=True, kw_only=True, omit_defaults=False):
    """A tenant that has limits or keys. `spent` is null unless it has a budget."""

    name: str
    keys: list[str]
    spent: Spent | None


class ApplyOptions(Struct, forbid_unknown_fields=True):
    prune: bool = False
    dry_run: bool = False


class ShardChoice(Struct, forbid_unknown_fields=True):
    shard: int | None = None


class ShardInfo(ShardSettings, frozen=True, kw_only=True):
    shard: int


class AuditFilter(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=config_store.AUDIT_ENTRIES)] = 100


class AuditInfo(AuditEntry, kw_only=True, omit_defaults=False):
    time: float


class Admin:
    """`who` goes into the audit log. With a `tenant`, the methods for teams know only that tenant's jobs."""

    def __init__(self, session: Session, who: str = "", tenant: str | None = None) -> None:
        self._session, self._operator, self._tenant = session, Operator(session, who), tenant
        self._sampler = Sampler(session)

    def acting_as(self, who: str, tenant: str | None = None) -> "Admin":
        """Another caller's, which shares this one's samples."""
        other = Admin(self._session, who, tenant)
        other._sampler = self._sampler
        return other

    # The fleet

    @endpoint("GET", "/status")
    async def status(self) -> Fleet:
        """The workers, models and shards, and any warnings."""
        return await self._session.fleet()

    @endpoint("GET", "/overview")
    async def overview(self) -> Overview:
        """The status, with what waits and the last ten minutes' rates."""
        return await self._sampler.overview()

    @endpoint("PUT", "/workers/{name}/drain")
    async def drain(self, name: str) -> None:
        """Gives the workers with this name or id no new jobs."""
        await self._operator.drain(name)

    @endpoint("DELETE", "/workers/{name}/drain")
    async def undrain(self, name: str) -> None:
        """Puts them back in service."""
        await self._operator.drain(name, undo=True)

    @endpoint("PATCH", "/settings", schema=changes_to(ShardSettings))
    async def configure(self, query: ShardChoice, body: Settings) -> list[ShardInfo]:
        """Changes the settings that are named, in one shard or in all, and returns them all."""
        defaults = asdict(ShardSettings())
        body = {name: defaults.get(name) if value is None else value for name, value in body.items()}
        numbers = await self._session.shards() if query.shard is None else [query.shard]
        return [ShardInfo(shard=n, **asdict(await self._session.configure(n, **body))) for n in numbers]

    # Jobs

    @endpoint("GET", "/jobs", for_teams=True)
    async def jobs(self, query: JobFilter) -> list[JobStatus]:
        """Unfinished jobs and those that ended lately, the latest first."""
        if self._is_foreign(query.tenant):
            return []
        return await self._session.jobs(**asdict(query) | {"tenant": self._tenant or query.tenant})

    @endpoint("GET", "/jobs/{id}", for_teams=True)
    async def job(self, id: str) -> JobStatus:
        """One job, also if it has ended and was not kept."""
        job = await self._session.explain(id)
        if self._is_foreign(job.tenant):  # the same for another tenant's job as for none
            raise not_found(id)
        return job

    @endpoint("POST", "/jobs/{id}/cancel", for_teams=True)
    async def cancel(self, id: str, body: Reason) -> JobStatus:
        """Cancels a job. One that has ended stays as it is."""
        job = await self.job(id)
        return job if job.ended else await self._session.cancel(id, body.reason)

    @endpoint("POST", "/jobs/{id}/retry")
    async def retry(self, id: str) -> NewJob:
        """Submits the request of a kept job that failed or was cancelled again."""
        try:
            return NewJob(await self._session.retry(id))
        except JobNotFound:
            await self.job(id)
            raise InvalidRequest(f"The request of job {id} was not kept. Submit it again.") from None

    @endpoint("POST", "/jobs/{id}/move")
    async def move(self, id: str) -> JobStatus:
        """Hands a running job over to another worker, which continues its answer."""
        return await self._session.move(id)

    @endpoint("POST", "/tenants/{name}/cancel")
    async def cancel_tenant(self, name: str, body: Reason) -> TenantJobs:
        """Cancels a tenant's unfinished jobs, and deletes its kept ones."""
        return TenantJobs(name, *await self._session.cancel_tenant(name, body.reason))

    # Models and prices

    @endpoint("GET", "/models")
    async def models(self) -> list[ModelSummary]:
        """The served models and the model names."""
        fleet, config = await self._session.fleet(), await self._session.config()
        served = set(await self._session.served_models())
        return [
            ModelSummary(
                name=name,
                served=name in served,
                workers=len(fleet.workers_for(name)),
                price=config.price_of(name),
                **asdict(config.models.get(name) or ModelName(to={})),
            )
            for name in sorted({*served, *config.models})
        ]

    @endpoint("PUT", "/models/{name}", schema=ModelName)
    async def set_model(self, name: str, body: Settings) -> Changes:
        """Makes a model name, or replaces all that it stood for."""
        return await self._operator.set("models", name, body)

    @endpoint("DELETE", "/models/{name}")
    async def remove_model(self, name: str) -> Changes:
        """Removes a model name, or forgets a model that no worker serves."""
        return await self._operator.remove_model(name)

    @endpoint("PATCH", "/prices/{name}", schema=changes_to(Price))
    async def update_price(self, name: str, body: Settings) -> Changes:
        """Gives a served model prices. Those that are not named stay."""
        return await self._operator.update("prices", name, body)

    @endpoint("DELETE", "/prices/{name}")
    async def remove_price(self, name: str) -> Changes:
        """Takes a model's prices away."""
        return await self._operator.remove("prices", name)

    # Keys and tenants

    @endpoint("GET", "/keys")
    async def keys(self) -> list[KeyInfo]:
        """Every key's settings, and never its secret."""
        table = await ApiKeys(self._session.bus).table()
        keys = sorted(table.keys.values(), key=lambda key: key.name)
        spent = await reports.spent(self._session, "key", [key.name for key in keys if key.has_budget])
        return [
            KeyInfo(**asdict(key), last_used=table.last_used.get(key.name), spent=spent.get(key.name))
            for key in keys
        ]

    @endpoint("POST", "/keys", schema=changes_to(ApiKey, fixed=("created",), name="NewKey"))
    async def create_key(self, body: Settings) -> Secret:
        """Makes a key. It needs a `name`, which is also its `tenant` by default."""
        if "created" in body:
            raise InvalidRequest("A key's `created` cannot be set.")
        given = {name: value for name, value in body.items() if value is not None}
        name = given.get("name", "")
        key = parse(ApiKey, {"name": name, "tenant": name} | given, f"the key {name!r:.80}")
        return Secret(await self._operator.create_key(key))

    @endpoint("PATCH", "/keys/{name}", schema=changes_to(ApiKey, fixed=("name", "created")))
    async def update_key(self, name: str, body: Settings) -> Changes:
        """Changes the settings that are named. The secret and the other settings stay."""
        return await self._operator.update_key(name, body)

    @endpoint("POST", "/keys/{name}/rotate")
    async def rotate_key(self, name: str, body: Rotation) -> Secret:
        """Gives a key a new secret."""
        return Secret(await self._operator.rotate_key(name, body.overlap))

    @endpoint("DELETE", "/keys/{name}")
    async def revoke_key(self, name: str) -> None:
        """Stops a key from working. Its batches fail, and its other jobs go on."""
        await self._operator.revoke_key(name)

    @endpoint("GET", "/tenants")
    async def tenants(self) -> list[TenantInfo]:
        """Each tenant that has limits or keys."""
        tenants, keys = (await self.config()).tenants, collections.defaultdict(list)
        for key in await ApiKeys(self._session.bus).all():
            keys[key.tenant].append(key.name)
        budgeted = [name for name, tenant in tenants.items() if tenant.has_budget]
        spent = await reports.spent(self._session, "tenant", budgeted)
        return [
            TenantInfo(
                **asdict(tenants.get(name, Tenant())), name=name, keys=keys[name], spent=spent.get(name)
            )
            for name in sorted({*tenants, *keys})
        ]

    @endpoint("PATCH", "/tenants/{name}", schema=changes_to(Tenant))
    async def update_tenant(self, name: str, body: Settings) -> Changes:
        """Changes the limits that are named, of a tenant that need not exist yet."""
        return await self._operator.update("tenants", name, body)

    @endpoint("DELETE", "/tenants/{name}")
    async def remove_tenant(self, name: str) -> Changes:
        """Takes away a tenant's limits. Its keys go on working."""
        return await self._operator.remove("tenants", name)

    # The whole configuration, and reports

    @endpoint("GET", "/config")
    async def config(self) -> FleetConfig:
        """The model names, tenants and prices."""
        return (await config_store.load(self._session.bus))[1]

    @endpoint("PUT", "/config", schema=FleetConfig)
    async def apply(self, query: ApplyOptions, body: Settings) -> Changes:
        """Sets all of these entries or, if one is wrong, none. With `prune` it removes the others."""
        wanted = parse(FleetConfig, body, "the configuration")
        for section, entries in body.items():  # so that a mistyped setting is refused, not dropped
            for name, values in entries.items():
                parse(SECTIONS[section], values, f"{name!r:.80}")
        return await self._operator.apply(wanted, prune=query.prune, dry_run=query.dry_run)

    @endpoint("GET", "/usage", for_teams=True)
    async def usage(self, query: UsageFilter) -> list[UsageRow]:
        """Requests and tokens, with a row for each combination of the `by` fields. Days are UTC's."""
        if self._is_foreign(query.tenant):
            return []
        return await reports.usage_report(
            self._session, query.by, query.since, query.until, self._tenant or query.tenant
        )

    @endpoint("GET", "/audit")
    async def audit(self, query: AuditFilter) -> list[AuditInfo]:
        """Who changed what, the latest first."""
        entries = await config_store.audit_log(self._session.bus, query.limit)
        return [AuditInfo(time=time, **asdict(entry)) for time, entry in entries]

    def _is_foreign(self, tenant: str | None) -> bool:
        return None not in (self._tenant, tenant) and tenant != self._tenant
