"""Joins a script in lua/ and the modules of lua/lib/ that it imports into one text for Redis.

Redis has no `require`, and runs every line of a script on every call. So all of this is done here:

    local Job = import 'jobs'     Inlines lib/jobs.lua, once. A module's last line, `return Job`,
                                  lists the names that can be imported. Its other names are private.
                                  A script may import inside an `if`, to pay for a module only there.
    KEY.job .. id                 A key of schema/layout.py, with the shard's prefix.
    CONST.READER_POLL             A value of `_constants`, below.
    CONST.Position.offset         A field's index in a tuple. `FIELDS` is how many there are.
    PACK.Delivery { job = id }    A MessagePack array, as a list of strings. Every field must be named.
                                  One whose type is a Struct takes nil, packed bytes or another PACK.
    state.preemption_rank         A field in `STORED_NAMES` becomes the name that it is stored under.

`KEY`, `CONST` and `PACK` are imported from 'schema'. Each file is valid Lua, so luacheck can read it.
"""

import itertools
import re
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

import msgspec
from msgspec import inspect

from fabric.bus import versions
from fabric.bus.schema import accounting, layout, messages, records
from fabric.fleet import Profile, ShardSettings
from fabric.jobs import JobResult
from fabric.protocol import routes
from fabric.protocol.usage import BYTES_PER_TOKEN

_IMPORT = re.compile(r" *local ([\w, ]+) = import '(\w+)'")
_EXPORT = re.compile(r"return ([\w, ]+)")
_DECLARATION = re.compile(r"local (?:function )?(\w+)")
_COMMENT = re.compile(r"^ *--.*$| -- .*$", re.MULTILINE)
_PACK = re.compile(r"\bPACK\.(\w+) (\{(?:[^{}]|\{[^{}]*\})*\})")
_ARGUMENT = re.compile(r"(\w+) = ((?:[^,(){}]|\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\})+)")
_RENAMED = re.compile(rf"\b(?:{'|'.join(records.STORED_NAMES)})\b")
_PACKABLE = {
    kind.__name__: kind
    for kind in (messages.Delivery, messages.Command, messages.InlineJob, accounting.EndedJob, JobResult)
}

# MessagePack's type bytes. Lua's cmsgpack is used only for scalars, as it would pack bytes as text.
_FIXARRAY, _NIL, _BIN32, _ARRAY16, _ARRAY32 = 0x90, 0xC0, 0xC6, 0xDC, 0xDD


class LinkError(Exception):
    """A script uses a name that its module or the schema does not have."""


class SourceLine(NamedTuple):
    file: str
    number: int
    code: str


def link(script: str) -> list[SourceLine]:
    exports = {"schema": ["CONST", "KEY", "PACK"]}
    constants = _constants()

    def resolve(line: SourceLine) -> Iterator[SourceLine]:
        """An import becomes its module's lines the first time, and nothing after that."""
        if not (match := _IMPORT.fullmatch(line.code)):
            yield line
            return
        names, module = match[1].split(", "), match[2]
        if module not in exports:
            exports[module] = []  # so that a circle of imports fails below
            yield from inline(module)
        if missing := set(names) - set(exports[module]):
            raise LinkError(f"{line.file}:{line.number}: '{module}' does not export {', '.join(missing)}")

    def inline(module: str) -> Iterator[SourceLine]:
        *body, last = _read(f"lib/{module}.lua", constants)
        if not (exported := _EXPORT.fullmatch(last.code)):
            raise LinkError(f"{last.file} must end with `return` and the names that it exports")
        for line in body:
            if _IMPORT.fullmatch(line.code):
                yield from resolve(line)
        exports[module] = exported[1].split(", ")
        yield last._replace(code=f"local {exported[1]} do")
        for line in body:
            if not _IMPORT.fullmatch(line.code):
                declared = _DECLARATION.match(line.code)
                public = declared and declared[1] in exports[module]
                yield line._replace(code=line.code.removeprefix("local ")) if public else line
        yield last._replace(code="end")

    return [linked for line in _read(f"{script}.lua", constants) for linked in resolve(line)]


def _read(file: str, constants: dict[str, object]) -> list[SourceLine]:
    """A file's lines of code, with all that they take from the schema filled in."""
    text = _COMMENT.sub("", (resources.files(__package__) / "lua" / file).read_text(encoding="utf-8"))
    try:
        text = _PACK.sub(lambda match: _pack(match) + "\n" * match[0].count("\n"), text)
        text = re.sub(
            r"\bKEY\.(\w+)", lambda match: f"key_prefix .. '{layout.SHARD_KEYS[match[1]].stem}'", text
        )
        text = re.sub(r"\bCONST\.([\w.]+)", lambda match: _literal(constants[match[1]]), text)
    except (KeyError, LinkError) as error:
        raise LinkError(f"{file} does not match the schema: {error}") from None
    text = text.replace("PACK.array_header(", f"struct.pack('>BI4', {_ARRAY32}, ")
    text = _RENAMED.sub(lambda match: records.STORED_NAMES[match[0]], text)
    return [SourceLine(file, number, code) for number, code in enumerate(text.split("\n"), 1) if code]


def _pack(match: re.Match[str]) -> str:
    values = {name: " ".join(value.split()) for name, value in _ARGUMENT.findall(match[2][1:-1])}
    fields = msgspec.structs.fields(_PACKABLE[match[1]])
    if wrong := values.keys() ^ {field.name for field in fields}:
        raise LinkError(f"PACK.{match[1]} lacks or has no field {', '.join(sorted(wrong))}")
    header = [_FIXARRAY + len(fields)] if len(fields) < 16 else [_ARRAY16, 0, len(fields)]
    parts = ["'" + "".join(f"\\{byte}" for byte in header) + "'"]
    for encoding, run in itertools.groupby(fields, lambda field: _encoding(field.type)):
        expressions = [values[field.name] for field in run]
        if encoding == "scalar":
            parts.append(f"cmsgpack.pack({', '.join(expressions)})")
        elif encoding == "bytes":
            parts += (f"struct.pack('>BI4', {_BIN32}, #{value}), {value}" for value in expressions)
        else:
            parts += (
                _pack(nested) if (nested := _PACK.fullmatch(value)) else f"{value} or '\\{_NIL}'"
                for value in expressions
            )
    return ", ".join(parts)


def _encoding(annotation: object) -> str:
    kind = inspect.type_info(annotation)
    if isinstance(kind, inspect.UnionType) and isinstance(kind.types[0], inspect.StructType):
        return "packed"
    return "bytes" if isinstance(kind, inspect.BytesType) else "scalar"


def _constants() -> dict[str, object]:
    """The values that Lua and Python must agree on."""
    defaults = msgspec.structs.asdict(ShardSettings())
    constants: dict[str, object] = {
        "SCRIPT_VERSION": versions.SCRIPT_VERSION,
        "OLDEST_COMPATIBLE": versions.OLDEST_COMPATIBLE,
        "COMPACT_VERSION": versions.COMPACT_VERSION,
        "JOURNAL_RECORD": _lua_format(messages.JOURNAL_RECORD.format),
        "JOURNAL_DELTA": _lua_format(messages.JOURNAL_DELTA.format),
        "USAGE_COUNTS": _lua_format(accounting.USAGE_COUNTS.format),
        "SPENDING": _lua_format(accounting.SPENDING.format),
        "SPENDING_SLOT": accounting.SPENDING_SLOT * 1000,
        "USAGE_DAYS": accounting.USAGE_DAYS,
        "MAX_USAGE_ROWS": accounting.MAX_USAGE_ROWS,
        "MAX_SPENDERS": accounting.MAX_SPENDERS,
        "BYTES_PER_TOKEN": BYTES_PER_TOKEN,
        "EMBEDDINGS": routes.EMBEDDINGS,
        "OTHERS": accounting.OTHERS,
        "OUTDATED": messages.OUTDATED.decode(),
        "WITH_ERRORS": messages.WITH_ERRORS.decode(),
        "INLINE": messages.INLINE,
        "REFUSED": messages.REFUSED,
        "FETCH_OFFSET": messages.FETCH_OFFSET,
        "READER_POLL": round(messages.READER_POLL * 1000),
        "IN_POOL_ID.COUNT_TOKENS": f',"{routes.COUNT_TOKENS}"',
        "IN_POOL_ID.TOKENIZE": f',"{routes.TOKENIZE}"',
        "JSON_SETTING_DEFAULTS": {name: defaults[name] for name in layout.JSON_SETTINGS},
        "FIELD_SETTING_DEFAULTS": {
            name: msgspec.json.encode(defaults[name]).decode() for name in layout.FIELD_SETTINGS
        },
    }
    for kind in (messages.Submission, messages.Position, messages.Leave, messages.Update):
        constants |= {f"{kind.__name__}.{field}": index for index, field in enumerate(kind._fields, 1)}
        constants[f"{kind.__name__}.FIELDS"] = len(kind._fields)
    for record in (records.Spec, records.JobState, records.WorkerRecord, Profile):
        constants[f"REQUIRED.{record.__name__}"] = record
    return constants


def _lua_format(python_format: str) -> str:
    """A format of Python's `struct`, for the library of that name in Redis's Lua."""
    return re.sub(r"(\d+)s", r"c\1", python_format).replace("I", "I4").replace("Q", "I8")


def _literal(value: object) -> str:
    """A value as Lua. A Struct class becomes a table of its required fields and their Lua types."""
    if isinstance(value, type) and issubclass(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        value = {field.encode_name: _lua_type(field.type) for field in fields if field.required}
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{name} = {_literal(item)}' for name, item in value.items())} }}"
    return repr(value)


def _lua_type(annotation: object) -> str:
    match inspect.type_info(annotation):
        case inspect.IntType() | inspect.FloatType():
            return "number"
        case inspect.BoolType():
            return "boolean"
        case inspect.StrType() | inspect.LiteralType():
            return "string"
    return "table"
