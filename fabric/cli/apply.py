"""`fabric apply`"""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from fabric.cli._ask import ask
from fabric.cli._limits import print_changes, warn_of_unknown, warn_of_unserved
from fabric.cli._options import GatewayUrls, RedisUrl
from fabric.cli._print import note
from fabric.config import SECTIONS, FleetConfig, parse
from fabric.core.admin import Admin, ApplyOptions
from fabric.core.operator import KINDS
from fabric.errors import InvalidRequest
from fabric.files import read_toml, setting_name


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="TOML, as `fabric export` prints it.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Also remove what the file does not have.")] = False,
    url: GatewayUrls = None,
    redis: RedisUrl = None,
) -> None:
    """Set the model names, tenants and prices of a file: all of them, or if one is wrong, none."""
    wanted = _read(file)

    async def apply(admin: Admin) -> list[str]:
        print_changes(await admin.apply(ApplyOptions(prune, dry_run), msgspec.to_builtins(wanted)))
        models, config = await admin.models(), await admin.config()
        allowed = {model for tenant in wanted.tenants.values() for model in tenant.models}
        warn_of_unknown(sorted(allowed - wanted.models.keys()), models)
        warn_of_unserved(wanted.prices, models)
        return [
            f"{KINDS[section]} {name}"
            for section in SECTIONS
            for name in getattr(config, section).keys() - getattr(wanted, section).keys()
        ]

    others = ask(url, redis, apply)
    if others and not prune:
        note(
            f"Not in the file, and left as they are: {', '.join(sorted(others)[:20])}. --prune removes them."
        )
    if dry_run:
        note("That is a preview. Nothing was changed.")


def _read(path: Path) -> FleetConfig:
    config = FleetConfig()
    for section, entries in _settings(read_toml(path), str(path)).items():
        if section not in SECTIONS or not isinstance(entries, dict):
            tables = "[models.NAME], [tenants.NAME] and [prices.MODEL]"
            raise InvalidRequest(f"{path} has {section!r:.80}, but may have only {tables}.")
        for name, values in entries.items():
            what = f"the {KINDS[section]} {name!r:.80} in {path}"
            if not isinstance(values, dict):
                raise InvalidRequest(f"Give {what} a table of its own, as in [{section}.NAME].")
            if _has_stray_table(values):
                raise InvalidRequest(
                    f'In {what}, a dot makes a table. Quote a name that has one: "llama-3.1-8b".'
                )
            getattr(config, section)[name] = parse(SECTIONS[section], _settings(values, what), what)
    return config


def _has_stray_table(entry: dict[str, Any]) -> bool:
    """The only table in an entry is `to`, and that has none."""
    for name, value in entry.items():
        if isinstance(value, dict) and (setting_name(name) != "to" or dict in map(type, value.values())):
            return True
    return False


def _settings(table: dict[str, Any], where: str) -> dict[str, Any]:
    settings = {setting_name(name): value for name, value in table.items()}
    if len(settings) < len(table):
        raise InvalidRequest(f"A setting or a section is spelled in two ways in {where}.")
    return settings
