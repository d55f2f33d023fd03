"""The models that a key can see and use."""

from collections.abc import Collection

from fabric.core.session import Session
from fabric.errors import InvalidRequest, UnknownModel
from fabric.fleet import find_model
from fabric.gateway.access import Grant
from fabric.gateway.errors import Forbidden
from fabric.gateway.parsing import names_model_plainly
from fabric.jobs import Request


class Models:
    """Nothing said here names a model that the key may not use."""

    def __init__(self, caller: Session, pipelines: Collection[str]) -> None:
        self._caller = caller
        self._pipelines = pipelines

    async def listing(self, grant: Grant) -> dict[str, object]:
        return {"object": "list", "data": [_card(name) for name in await self._names(grant)]}

    async def card(self, grant: Grant, name: str) -> dict[str, object]:
        names = await self._names(grant)
        if found := find_model(name, names):
            return _card(found)
        raise _unknown(name, names)

    async def resolve(self, grant: Grant, request: Request) -> str:
        """The full name of the model or pipeline that is to answer."""
        name = await self._permitted(grant, request) if grant.models else request.model
        if name is not None and name in self._pipelines:
            return name
        try:
            return await self._caller.resolve(name, request.route)
        except UnknownModel:
            if name is None:
                raise
            raise _unknown(name, await self._names(grant)) from None

    async def _permitted(self, grant: Grant, request: Request) -> str:
        if not names_model_plainly(request):
            raise InvalidRequest("The body must name its model only as `model`, in lower case")
        if request.model is None:
            names = await self._names(grant)
            if len(names) != 1:
                raise InvalidRequest(f"Name a model. {_choice(names)}")
            return names[0]
        if not grant.allows(request.model):
            raise Forbidden(
                f"This key may not use {request.model[:256]!r}. {_choice(await self._names(grant))}"
            )
        return request.model

    async def _names(self, grant: Grant) -> list[str]:
        return sorted(filter(grant.allows, {*await self._caller.models(), *self._pipelines}))


def _card(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "fabric"}


def _unknown(name: str, names: list[str]) -> UnknownModel:
    return UnknownModel(f"No worker serves {name[:256]!r}. {_choice(names)}")


def _choice(names: list[str]) -> str:
    return f"The models are: {', '.join(names)}" if names else "There are no models; start a worker"
