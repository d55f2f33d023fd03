"""The flags that keys and tenants share, and how settings and their changes are shown."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any

import typer

from fabric.bus.schema.accounting import AuditEntry
from fabric.cli._print import Line, clock, note, print_lines
from fabric.core.admin import ModelSummary
from fabric.errors import InvalidRequest
from fabric.fleet import find_model

Models = Annotated[
    list[str] | None, typer.Option("--model", metavar="NAME", help="Allow only this model. Repeatable.")
]
MaxPriority = Annotated[int | None, typer.Option(metavar="N", help="The highest priority allowed.")]
RequestsPerMinute = Annotated[
    int | None, typer.Option("--requests-per-minute", "--rpm", metavar="N", help="Across all gateways.")
]
TokensPerMinute = Annotated[
    int | None, typer.Option("--tokens-per-minute", "--tpm", metavar="N", help="Input and output tokens.")
]
TokensPerDay = Annotated[int | None, typer.Option(metavar="N", help="The same, in a UTC day.")]
TokensPerMonth = Annotated[int | None, typer.Option(metavar="N", help="The same, in a calendar month.")]
MaxJobs = Annotated[int | None, typer.Option(metavar="N", help="Concurrent jobs, queued or running.")]
MaxBytes = Annotated[
    int | None, typer.Option(metavar="N", help="Held in Redis by its jobs' bodies and results.")
]
MaxTimeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="The longest that a job may take.")]
MaxKeep = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="The longest that a finished job is kept.")
]
Unset = Annotated[
    list[str] | None, typer.Option(metavar="FLAG", help="Take a setting away, such as max-jobs. Repeatable.")
]

_FIELDS = {"model": "models", "default": "defaults", "rpm": "requests_per_minute", "tpm": "tokens_per_minute"}


def given(context: typer.Context, fields: Collection[str]) -> dict[str, Any]:
    """The settings that a command's flags name. Those of --unset are None."""
    flags = {_FIELDS.get(flag, flag): value for flag, value in context.params.items()}
    settings = {name: flags[name] for name in fields if flags.get(name) not in (None, (), [])}
    for flag in flags.get("unset") or ():
        name = flag.lower().lstrip("-").replace("-", "_")
        if (name := _FIELDS.get(name, name)) not in fields:
            raise InvalidRequest(
                f"--unset takes the name of a setting's flag, such as max-jobs, not {flag!r:.80}."
            )
        if settings.setdefault(name, None) is not None:
            raise InvalidRequest(f"{flag} cannot be both set and unset.")
    return settings


def warn_of_unknown(models: Iterable[str], known: Iterable[ModelSummary]) -> None:
    names = {model.name for model in known}
    for model in models:
        if not find_model(model, names):
            note(f"Warning: no worker has served {model!r} yet. Give each model its own --model.")


def warn_of_unserved(priced: Iterable[str], known: Iterable[ModelSummary]) -> None:
    served = {model.name for model in known if model.served}
    for model in priced:
        if not find_model(model, served):
            note(f"Warning: no worker has served {model!r} lately. Prices are for served models, not names.")


def describe(settings: Mapping[str, Any]) -> str:
    """Those that are set, under their flags' names."""
    shown = ((name, _show(name, value)) for name, value in settings.items() if value is not False)
    return "  ".join(f"{name.replace('_', '-')}={text}" for name, text in shown if text)


def describe_change(entry: AuditEntry) -> str:
    return "; ".join(
        f"{name.replace('_', '-')}: "
        + " -> ".join(_show(name, value) or "none" for value in (values[1:] if values[0] is None else values))
        for name, values in entry.changes.items()
    )


def print_changes(entries: Iterable[AuditEntry]) -> None:
    lines = [Line(f"{e.action} {e.kind} {e.name}  {describe_change(e)}".rstrip()) for e in entries]
    print_lines(lines or [Line("No changes.")])


def _show(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{item}={_show('', each)}" for item, each in value.items())
    if isinstance(value, tuple | list):
        return ",".join(value)
    if isinstance(value, float):
        return clock(value).replace(" ", "T") if name in ("expires", "last_used") else f"{value:.12g}"
    return "" if value is None else "yes" if value is True else str(value)
