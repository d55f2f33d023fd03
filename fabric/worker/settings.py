"""What a worker can be told, by flags or by a file."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from fabric.bus.keys import MAX_SHARDS
from fabric.errors import InvalidRequest
from fabric.files import read_toml, setting_name
from fabric.fleet import Role
from fabric.jobs import Name, Seconds
from fabric.worker.engine.address import EngineAddress

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Pause = Annotated[float, Meta(ge=0, le=365 * 86_400)]

_OF_THE_PROCESS = ("redis", "metrics_port", "metrics_host", "json_logs", "config")


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """Each is the flag of the same name; `fabric worker --help` says what they do."""

    engine: str
    name: Name | None = None
    capacity: Count | None = None
    model: tuple[str, ...] = ()
    shard: Annotated[int, Meta(ge=0, lt=MAX_SHARDS)] = 0
    capability: tuple[Name, ...] = ()
    header: tuple[str, ...] = ()
    route: tuple[Name, ...] = ()
    role: Role = "mixed"
    peer: tuple[str, ...] = ()
    exec: str | None = None
    restart_after: Seconds = 30
    start_timeout: Seconds = 1800
    continuation: Literal["auto", "on", "off"] = "auto"
    weights: tuple[Name, ...] = ()
    health_path: str | None = None
    health_interval: Pause = 1
    unhealthy_after: Count = 3
    healthy_after: Count = 2
    max_failures: Count = 10
    first_token_timeout: Seconds = 300
    token_timeout: Seconds = 120
    max_output: Annotated[int, Meta(ge=1, le=1 << 30)] = 256 << 20
    max_token_delay: Annotated[float, Meta(ge=0, le=1)] = 0.05
    heartbeat: Seconds = 1
    heartbeat_ttl: Seconds = 5
    grace: Pause = 60

    def __post_init__(self) -> None:
        if self.heartbeat_ttl <= self.heartbeat:
            raise InvalidRequest("heartbeat-ttl must be longer than heartbeat.")
        if bad := [route for route in self.route if not re.fullmatch(r"/[!-~]*", route)]:
            raise InvalidRequest(f"The route {bad[0]!r} is not a path. Write it as /generate.")
        _ = self.aliases, self.peers, EngineAddress(self.engine, self.headers)

    @property
    def aliases(self) -> dict[str, str]:
        """The engine's name for each model that `model` names."""
        pairs = [(name, there or name) for name, _, there in (text.partition("=") for text in self.model)]
        if not all(0 < len(name) <= 256 for name, _ in pairs):
            raise InvalidRequest("Write a model as NAME or NAME=ENGINE_NAME, in up to 256 characters.")
        return dict(pairs)

    @property
    def weights_by_model(self) -> dict[str, str]:
        """By the engine's name for a model, or under "" for all of them."""
        pairs = (text.rpartition("=") for text in self.weights)
        return {self.aliases.get(model, model): name for model, _, name in pairs}

    @property
    def headers(self) -> dict[str, str]:
        return _pairs(self.header, ":", "Write a header as 'Name: value'.")

    @property
    def peers(self) -> dict[str, str]:
        return _pairs(self.peer, "=", "Write what a peer needs as KEY=VALUE.")

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Names may be in any case and have dashes, and one value may stand for a list of one."""
        fields = {field.name: field.type for field in msgspec.structs.fields(cls)}
        clean = {}
        for given, value in values.items():
            if (name := setting_name(given)) not in fields:
                raise InvalidRequest(f"{where}Unknown setting {given!r}.{_hint(name)}")
            if get_origin(fields[name]) is Literal and isinstance(value, str):
                value = value.lower()
            clean[name] = [value] if get_origin(fields[name]) is tuple and isinstance(value, str) else value
        if "engine" not in clean:
            raise InvalidRequest(f"{where}Say where the engine is, as in --engine http://127.0.0.1:8000.")
        try:
            msgspec.json.encode(clean)  # bytes that the shell's locale could not decode fail here
            return msgspec.convert(clean, cls)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `$.")
            name, problem = path.rstrip("`"), problem.replace(" | null", "")
            if get_origin(fields.get(name)) is Literal:
                problem = f"It is one of {', '.join(get_args(fields[name]))}"
            raise InvalidRequest(f"{where}Bad {name.replace('_', '-')}: {problem}.") from None
        except UnicodeError:
            raise InvalidRequest(f"{where}A setting is not valid Unicode text.") from None
        except InvalidRequest as error:
            raise InvalidRequest(f"{where}{error}") from None


def read_config(path: Path, flags: Mapping[str, Any]) -> list[WorkerSettings]:
    """One worker for each [[worker]] table. Flags, and then the file's top level, give their defaults."""
    config = _by_flag(read_toml(path))
    tables = config.pop("worker", [{}] if config else [])
    tables = [tables] if isinstance(tables, dict) else tables
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InvalidRequest(f"{path} needs a [[worker]] table for each engine.")
    return [
        WorkerSettings.parse(config | _by_flag(flags) | _by_flag(table), f"{path}, worker {number}: ")
        for number, table in enumerate(tables, 1)
    ]


def _hint(unknown: str) -> str:
    names = ("worker", *WorkerSettings.__struct_fields__, *_OF_THE_PROCESS)
    for near in difflib.get_close_matches(unknown, names, 1):
        spelled = "[[worker]]" if near == "worker" else near.replace("_", "-")
        if near in _OF_THE_PROCESS:
            return f" Give --{spelled} on the command line: it holds for the whole process."
        return f" Did you mean {spelled}?"
    return " `fabric worker --help` lists them."


def _by_flag(table: Mapping[str, Any]) -> dict[str, Any]:
    named = {setting_name(given).replace("_", "-"): value for given, value in table.items()}
    if len(named) < len(table):
        twice = next(a for a in table if sum(setting_name(a) == setting_name(b) for b in table) > 1)
        raise InvalidRequest(f"The setting {twice!r} is given twice, in two spellings.")
    return named


def _pairs(texts: tuple[str, ...], separator: str, advice: str) -> dict[str, str]:
    parts = [text.partition(separator) for text in texts]
    if not all(key.strip() and found for key, found, _ in parts):
        raise InvalidRequest(advice)  # the text itself may be a secret
    return {key.strip(): value.strip() for key, _, value in parts}
