"""Prefill and decode on two engines. Each provider says who may pair, and what each leg is sent."""

import hashlib
import uuid
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct

from fabric.errors import InvalidRequest, validation_message
from fabric.text import printable

Port = Annotated[int, Meta(ge=1, le=65535)]


class Peer(Struct, kw_only=True, forbid_unknown_fields=True):
    """What the other half of a pair must know about an engine, and `--peer` can set."""

    host: str
    group: str = ""
    """Engines pair only within a group, such as the machines on one RDMA network."""


P = TypeVar("P", bound=Peer)


class Pairing(Struct, frozen=True):
    """The fields of the same names in a worker's Profile."""

    pairs_with: tuple[str, ...] = ()
    prefill_first: bool = False
    peer: dict[str, Any] = {}

    @classmethod
    def of(cls, provider: str, peer: Peer, tags: Iterable[str], *, prefill_first: bool = False) -> Self:
        """Two engines pair if they share their provider, their group and one of the tags."""
        scoped = (":".join(filter(None, (provider, peer.group, tag))) for tag in tags)
        return cls(tuple(dict.fromkeys(scoped)), prefill_first, msgspec.to_builtins(peer))


class Leg(Struct, frozen=True):
    """One half of a prefill/decode attempt."""

    role: Literal["prefill", "decode"]
    attempt: str
    prefill: dict[str, Any]
    decode: dict[str, Any]
    """This and `prefill` are what the two workers advertise as `Profile.peer`."""
    handoff: bytes = b""
    """What the prefill leg wrote to its sink, where decode has to wait for that."""

    @property
    def digest(self) -> bytes:
        """The source of handshake ids: the same on both legs, and new for every attempt."""
        return hashlib.blake2b(self.attempt.encode(), digest_size=16).digest()

    @property
    def request_id(self) -> uuid.UUID:
        return uuid.UUID(bytes=self.digest, version=4)


def read_peer(kind: type[P], told: Mapping[str, object], overrides: Mapping[str, str]) -> P:
    """What the engine `told`, under `--peer`'s overrides. Raises InvalidRequest."""
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    if unknown := sorted(overrides.keys() - fields.keys()):
        raise InvalidRequest(
            f"Unknown --peer key {printable(unknown[0])}. This engine takes {', '.join(fields)}"
        )
    values = {name: value for name, value in {**told, **overrides}.items() if name in fields and value}
    if missing := [name for name, field in fields.items() if field.required and name not in values]:
        flags = " ".join(f"--peer {name}=..." for name in missing)
        raise InvalidRequest(f"The engine does not tell what its peer needs. Give {flags}")
    for name, value in values.items():
        if get_origin(fields[name].type) is list:
            values[name] = str(value).replace(",", " ").split()
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Bad --peer value: {validation_message(error)}") from None
