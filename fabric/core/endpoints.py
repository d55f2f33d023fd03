"""Declares a method as an HTTP route. The gateway's handler, the OpenAPI description and the client that the
commands use with --url all come from that one declaration.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

F = TypeVar("F", bound=Callable[..., Any])

ADMIN_PATH = "/admin/v1"
ACCOUNT_PATH = "/v1/account"


class Endpoint(NamedTuple):
    """A function's parameter `query` is the URL's query, `body` the JSON body, and any other is in `path`."""

    function: Callable[..., Any]
    method: str
    path: str
    for_teams: bool
    """Whether it is also under ACCOUNT_PATH, where any key may call it and sees only its own tenant."""
    schema: Any
    """What the description says of a body that the function checks itself."""

    @property
    def types(self) -> dict[str, Any]:
        return inspect.get_annotations(self.function)


def endpoint(method: str, path: str, *, for_teams: bool = False, schema: Any = None) -> Callable[[F], F]:
    def declare(function: F) -> F:
        vars(function)["endpoint"] = Endpoint(function, method, path, for_teams, schema)
        return function

    return declare


def endpoints(owner: type) -> Iterator[Endpoint]:
    return (member.endpoint for member in vars(owner).values() if hasattr(member, "endpoint"))


def changes_to(kind: type[Struct], *, fixed: tuple[str, ...] = (), name: str = "") -> type[Struct]:
    """The schema of a PATCH: any of the fields, or null to put one back to its default."""
    fields = [(f.name, f.type | None | UnsetType, UNSET) for f in msgspec.structs.fields(kind)]
    return msgspec.defstruct(
        name or f"{kind.__name__}Changes", [field for field in fields if field[0] not in fixed]
    )
