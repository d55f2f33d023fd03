"""The /v1/models routes, and which model a request means."""

from collections.abc import Collection

from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from fabric.core.session import Session
from fabric.errors import InvalidRequest, UnknownModel
from fabric.fleet import Fleet, find_model
from fabric.gateway.auth import GRANT, Grant
from fabric.gateway.errors import Forbidden
from fabric.gateway.openapi import operation
from fabric.gateway.parsing import models_named
from fabric.gateway.responses import json_response
from fabric.jobs import Request

_NONE_ALLOWED = "No model is served that both this key and its tenant may use"


class ModelCard(Struct, kw_only=True):
    """Has the fields of both OpenAI's and Anthropic's APIs."""

    id: str
    object: str = "model"
    created: int = 0
    owned_by: str = "fabric"
    type: str = "model"
    display_name: str
    created_at: str = "1970-01-01T00:00:00Z"
    # The context length, by the names that vLLM, OpenRouter and Anthropic give it.
    max_model_len: int | UnsetType = UNSET
    context_length: int | UnsetType = UNSET
    max_input_tokens: int | UnsetType = UNSET


class ModelList(Struct, kw_only=True):
    object: str = "list"
    data: list[ModelCard]
    has_more: bool = False
    first_id: str | None
    last_id: str | None


class ModelRoutes:
    """Nothing said here names a model that the key may not use."""

    def __init__(self, session: Session, pipelines: Collection[str]) -> None:
        self._session = session
        self._pipelines = pipelines

    @operation(reply=ModelList)
    async def index(self, request: web.Request) -> web.Response:
        """Lists what live workers offer. With none alive it lists the known models, whose jobs would wait."""
        names, fleet = await self._known(request[GRANT]), await self._session.fleet()
        if fleet.workers:
            offered = {*self._pipelines, *(model for worker in fleet.workers for model in worker.models)}
            names = [name for name in names if offered.intersection(fleet.models_behind(name))]
        first, last = (names[0], names[-1]) if names else (None, None)
        cards = [_card(name, fleet) for name in names]
        return json_response(ModelList(data=cards, first_id=first, last_id=last))

    @operation(reply=ModelCard)
    async def show(self, request: web.Request) -> web.Response:
        """Shows a model that a worker has served in the last day, or a model name."""
        name, names = request.match_info["name"], await self._known(request[GRANT])
        if found := find_model(name, names):
            return json_response(_card(found, await self._session.fleet()))
        raise _unknown(name, names)

    async def resolve(self, grant: Grant, request: Request) -> str:
        """The full name of the model or pipeline that is to answer."""
        name = await self._permitted(grant, request) if grant.limits_models else request.model
        if name is not None and name in self._pipelines:
            return name
        try:
            return await self._session.resolve(name, request.route)
        except UnknownModel:
            if name is None:
                raise
            raise _unknown(name, await self._known(grant)) from None

    async def _permitted(self, grant: Grant, request: Request) -> str:
        """The body counts too: on a route of its own, an engine is sent whichever model that names."""
        for name in filter(None, (request.model, *models_named(request))):
            if not grant.allows(name):
                choices = _choices(await self._known(grant), _NONE_ALLOWED)
                raise Forbidden(f"This key may not use {name[:256]!r}. {choices}")
        if request.model is None:
            names = await self._known(grant)
            if len(names) != 1:
                raise InvalidRequest(f"Name a model. {_choices(names, _NONE_ALLOWED)}")
            return names[0]
        return request.model

    async def _known(self, grant: Grant) -> list[str]:
        """The pipelines, the model names, and the models that a worker has served lately."""
        return sorted(filter(grant.allows, {*await self._session.models(), *self._pipelines}))


def _card(name: str, fleet: Fleet) -> ModelCard:
    # Any of the model's workers may get a request, so only the shortest context is safe to fill.
    models = fleet.models_behind(name)
    lengths = [n for worker in fleet.workers for model in models if (n := worker.context_lengths.get(model))]
    length = min(lengths) if lengths else UNSET
    return ModelCard(
        id=name, display_name=name, max_model_len=length, context_length=length, max_input_tokens=length
    )


def _unknown(name: str, names: list[str]) -> UnknownModel:
    return UnknownModel(f"No worker serves {name[:256]!r}. {_choices(names)}")


def _choices(names: list[str], if_none: str = "There are no models; start a worker") -> str:
    return f"The models are: {', '.join(names)}" if names else if_none
