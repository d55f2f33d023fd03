"""Changes to keys, tenants, model names, prices and workers. Each is written to the audit log."""

import logging
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from fabric.bus import catalog, config_store
from fabric.bus.api_keys import ApiKey, ApiKeys
from fabric.bus.schema.accounting import AuditEntry
from fabric.config import SECTIONS, FleetConfig, check_name, parse
from fabric.core.inspector import Inspector
from fabric.errors import FabricError, InvalidRequest
from fabric.fleet import find_model

log = logging.getLogger(__name__)

_LONGEST_OVERLAP = 365 * 86_400

KINDS = {"models": "model name", "tenants": "tenant", "prices": "price"}
"""What an entry of each section of the configuration is called."""


class Operator:
    def __init__(self, inspector: Inspector, who: str) -> None:
        self._inspector, self._who = inspector, who
        self._keys = ApiKeys(inspector.bus)

    async def edit(
        self, change: Callable[[FleetConfig], None], *, dry_run: bool = False, known: Iterable[str] = ()
    ) -> list[AuditEntry]:
        """Makes all of a change to the configuration or none of it, and returns what it changed.

        `change` edits a copy. It is called again if someone else was quicker. A model name may point at a
        `known` model as at a served one.
        """
        bus, served = self._inspector.bus, {*await self._inspector.served_models(), *known}
        while True:
            version, before = await config_store.load(bus)
            after = FleetConfig(**{section: dict(getattr(before, section)) for section in SECTIONS})
            change(after)
            after.check(before, served)
            changed: dict[tuple[str, str], Struct | None] = {}
            entries = []
            for section in SECTIONS:
                old, new = getattr(before, section), getattr(after, section)
                for name in sorted(old.keys() | new.keys()):
                    if old.get(name) != new.get(name):
                        if name not in old:
                            _check_fits_path(name)
                        changed[section, check_name(name)] = new.get(name)
                        entries.append(self._difference(KINDS[section], name, old.get(name), new.get(name)))
            if dry_run or not changed:
                return entries
            if await config_store.save(bus, version, changed):
                await self._record(entries)
                return entries

    async def set(self, section: str, name: str, values: Mapping[str, object]) -> list[AuditEntry]:
        """Replaces one entry of the configuration."""
        entry = parse(SECTIONS[section], values, f"the {KINDS[section]} {name!r:.80}")
        return await self.edit(lambda config: getattr(config, section).update({name: entry}))

    async def update(self, section: str, name: str, changes: Mapping[str, object]) -> list[AuditEntry]:
        """Changes only the settings that are named. None puts one back to its default."""
        kind = SECTIONS[section]

        def update(config: FleetConfig) -> None:
            entries = getattr(config, section)
            values = _changed(entries.get(name) or kind(), changes)
            entries[name] = parse(kind, values, f"the {KINDS[section]} {name!r:.80}")

        return await self.edit(update)

    async def apply(self, wanted: FleetConfig, *, prune: bool, dry_run: bool) -> list[AuditEntry]:
        """Sets all of these entries. With `prune` it removes the others."""

        def apply(config: FleetConfig) -> None:
            if prune and wanted == FleetConfig() != config:  # as a failed export leaves it
                raise InvalidRequest("The configuration is empty, so --prune would remove everything.")
            for section in SECTIONS:
                setattr(
                    config, section, ({} if prune else getattr(config, section)) | getattr(wanted, section)
                )

        return await self.edit(apply, dry_run=dry_run)

    async def restore(self, saved: FleetConfig) -> list[AuditEntry]:
        """Adds the entries that are missing, although the workers of their models may not be back yet."""

        def add(config: FleetConfig) -> None:
            for section in SECTIONS:
                setattr(config, section, getattr(saved, section) | getattr(config, section))

        return await self.edit(
            add, known=(model for name in saved.models for model in saved.behind(name, with_idle=True))
        )

    async def remove(self, section: str, name: str) -> list[AuditEntry]:
        def remove(config: FleetConfig) -> None:
            if getattr(config, section).pop(name, None) is None:
                raise InvalidRequest(f"There is no {KINDS[section]} {name!r:.80}.")

        return await self.edit(remove)

    async def remove_model(self, name: str) -> list[AuditEntry]:
        """Removes a model name. Failing that, it forgets a model that has no worker and no jobs."""
        inspector = self._inspector
        fleet, config = await inspector.fleet(), await inspector.config()
        if name in config.models or not (model := find_model(name, await inspector.served_models())):
            return await self.remove("models", name)
        if workers := [worker.name for worker in fleet.workers if model in worker.models]:
            raise InvalidRequest(f"The worker {workers[0]} serves {model!r}. Stop its workers first.")
        if any(each.name == model and each.queued for each in fleet.models):
            raise InvalidRequest(f"Jobs wait for {model!r}. Cancel them first.")
        if names := [each for each, behind in fleet.names.items() if model in behind]:
            raise InvalidRequest(f"The model name {names[0]!r} points at {model!r}. Change it first.")
        for shard in await inspector.shards():
            await catalog.forget_model(inspector.bus.shard(shard), model)
        return await self.note("forget", "model", model)

    async def create_key(self, key: ApiKey) -> str:
        _check_fits_path(key.name, key.tenant)
        secret = await self._keys.create(key)
        await self._record([self._difference("key", key.name, None, key)])
        return secret

    async def update_key(self, name: str, changes: Mapping[str, Any]) -> list[AuditEntry]:
        """As `update`. New `defaults` are added to the key's own."""

        if fixed := changes.keys() & {"name", "created"}:
            raise InvalidRequest(f"A key's `{fixed.pop()}` cannot be changed.")

        _check_fits_path(changes.get("tenant"))

        def update(key: ApiKey) -> ApiKey:
            added = changes.get("defaults")
            defaults = {"defaults": key.defaults | added} if added and isinstance(added, dict) else {}
            return parse(ApiKey, _changed(key, {**changes, **defaults}), f"the key {name!r:.80}")

        before, after = await self._keys.update(name, update)
        return await self._record([self._difference("key", name, before, after)] if before != after else [])

    async def rotate_key(self, name: str, overlap: float) -> str:
        if not 0 <= overlap <= _LONGEST_OVERLAP:
            raise InvalidRequest(f"--overlap must be from 0 to {_LONGEST_OVERLAP:,} seconds.")
        secret = await self._keys.rotate(name, overlap)
        await self.note("rotate", "key", name, overlap=overlap)
        return secret

    async def revoke_key(self, name: str) -> None:
        await self._keys.revoke(name)
        await self.note("revoke", "key", name)

    async def drain(self, worker: str, *, undo: bool = False) -> None:
        workers = (await self._inspector.fleet()).workers
        known = any(worker in (each.name, each.id) for each in workers)
        if not (known and await self._inspector.drain(worker, undo=undo)):
            others = ", ".join(sorted({each.name for each in workers})[:50])
            choices = f"The workers are: {others}." if others else "No worker is alive."
            raise InvalidRequest(f"No live worker has the name or id {worker!r}. {choices}")
        await self.note("undrain" if undo else "drain", "worker", worker)

    async def note(self, action: str, kind: str, name: str, **details: object) -> list[AuditEntry]:
        """Records something that was done."""
        changes = {detail: (None, value) for detail, value in details.items()}
        return await self._record([self._entry(action, kind, name, changes)])

    def _difference(self, kind: str, name: str, before: Struct | None, after: Struct | None) -> AuditEntry:
        old, new = _settings(before), _settings(after)
        changes = {
            each: (old.get(each), new.get(each)) for each in old | new if old.get(each) != new.get(each)
        }
        action = "create" if before is None else "remove" if after is None else "update"
        return self._entry(action, kind, name, changes)

    def _entry(self, action: str, kind: str, name: str, changes: dict[str, tuple[Any, Any]]) -> AuditEntry:
        return AuditEntry(
            id=secrets.token_hex(8), who=self._who, action=action, kind=kind, name=name, changes=changes
        )

    async def _record(self, entries: Sequence[AuditEntry]) -> list[AuditEntry]:
        """The change has been made, and a new secret must reach its owner. So a failure is only logged."""
        try:
            await config_store.log_changes(self._inspector.bus, entries)
        except FabricError as error:
            log.warning("The change was made, but it is not in the audit log. %s", error)
        return list(entries)


def _changed(entry: Struct, changes: Mapping[str, object]) -> dict[str, object]:
    values = msgspec.structs.asdict(entry) | dict(changes)
    return {name: value for name, value in values.items() if value is not None or not hasattr(entry, name)}


def _settings(entry: Struct | None) -> dict[str, Any]:
    """Those that are set."""
    fields = {} if entry is None else msgspec.to_builtins(entry)
    return {
        name: value
        for name, value in fields.items()
        if name not in ("name", "created") and value is not False and value not in (None, (), [], {})
    }


def _check_fits_path(*names: object) -> None:
    if "." in names or ".." in names:
        raise InvalidRequest("A name cannot be `.` or `..`, since no URL of the admin API could hold it.")
