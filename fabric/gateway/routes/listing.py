"""What the routes of files and batches share: whose they are, their parameters, and their paged lists."""

from collections.abc import Callable, Mapping
from typing import Generic, Literal, Protocol, Self, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct

from fabric.bus.file_index import FileIndex, Listing
from fabric.bus.schema.files import StoredRecord
from fabric.errors import InvalidRequest, validation_message
from fabric.gateway import parsing
from fabric.gateway.auth import GRANT


class HasId(Protocol):
    @property
    def id(self) -> str: ...


S = TypeVar("S", bound=Struct)
R = TypeVar("R", bound=StoredRecord)
Item = TypeVar("Item", bound=HasId)


class ObjectList(Struct, Generic[Item]):
    object: Literal["list"]
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, items: list[Item], limit: int) -> Self:
        data = items[:limit]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return cls("list", data, first, last, has_more=len(items) > limit)


def tenant_of(request: web.Request) -> str:
    """The key's tenant. With no keys it is X-Fabric-Tenant, or `default`."""
    grant = request[GRANT]
    return grant.tenant or grant.options(parsing.parse_headers(request.headers).job_options, True).tenant


def parameters(values: Mapping[str, object], kind: type[S]) -> S:
    """Checks a query string or the fields of a form."""
    try:
        return msgspec.convert(dict(values), kind, strict=False)
    except msgspec.ValidationError as error:
        raise bad_parameter(error) from None


def bad_parameter(error: Exception) -> InvalidRequest:
    return InvalidRequest(f"Bad parameter: {validation_message(error):.300}")


async def read_page(
    index: FileIndex,
    listing: Listing,
    kind: type[R],
    tenant: str,
    show: Callable[[R, float], Item | None],
    *,
    after: str | None,
    limit: int,
    newest_first: bool = True,
) -> ObjectList[Item]:
    """`show` is given each record and the time. It returns None for one that is to be left out."""
    items: list[Item] = []
    while len(items) <= limit and (ids := await index.ids(listing, tenant, after, newest_first=newest_first)):
        for record, now, _ in await index.read_all(kind, ids):
            if record and (item := show(record, now)):
                items.append(item)
        after = ids[-1]
    return ObjectList.of(items, limit)
