"""The /v1/models routes, and which model a request means."""

from collections.abc import Collection

from aiohttp import web

from fabric.core.session import Session
from fabric.errors import InvalidRequest, UnknownModel
from fabric.fleet import Fleet, find_model
from fabric.gateway.auth import GRANT, Grant
from fabric.gateway.errors import Forbidden
from fabric.gateway.parsing import has_miscased_model
from fabric.gateway.responses import json_response
from fabric.jobs import Request

_NONE_ALLOWED = "No model is served that both this key and its tenant may use"


class ModelRoutes:
    """Nothing said here names a model that the key may not use."""

    def __init__(self, session: Session, pipelines: Collection[str]) -> None:
        self._session = session
        self._pipelines = pipelines

    async def index(self, request: web.Request) -> web.Response:
        """Lists what live workers offer. With none alive it lists the known models, whose jobs would wait."""
        names, fleet = await self._known(request[GRANT]), await self._session.fleet()
        if fleet.workers:
            offered = {*self._pipelines, *(model for worker in fleet.workers for model in worker.models)}
            names = [name for name in names if offered.intersection(fleet.names.get(name, (name,)))]
        first, last = (names[0], names[-1]) if names else (None, None)
        cards = [_card(name, fleet) for name in names]
        return json_response(
            {"object": "list", "data": cards, "has_more": False, "first_id": first, "last_id": last}
        )

    async def show(self, request: web.Request) -> web.Response:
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
        if has_miscased_model(request):
            raise InvalidRequest("The body must name its model only as `model`, in lower case")
        if request.model is None:
            names = await self._known(grant)
            if len(names) != 1:
                raise InvalidRequest(f"Name a model. {_choices(names, _NONE_ALLOWED)}")
            return names[0]
        if not grant.allows(request.model):
            choices = _choices(await self._known(grant), _NONE_ALLOWED)
            raise Forbidden(f"This key may not use {request.model[:256]!r}. {choices}")
        return request.model

    async def _known(self, grant: Grant) -> list[str]:
        """The pipelines, the model names, and the models that a worker has served lately."""
        return sorted(filter(grant.allows, {*await self._session.models(), *self._pipelines}))


def _card(name: str, fleet: Fleet) -> dict[str, object]:
    """One object with the fields of both OpenAI's and Anthropic's APIs."""
    card: dict[str, object] = {"id": name, "object": "model", "created": 0, "owned_by": "fabric"}
    card |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    # Any of the model's workers may get a request, so only the shortest context is safe to fill.
    models = fleet.names.get(name, (name,))
    if lengths := [
        n for worker in fleet.workers for model in models if (n := worker.context_lengths.get(model))
    ]:
        # The names that vLLM, OpenRouter and Anthropic give it.
        card |= dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), min(lengths))
    return card


def _unknown(name: str, names: list[str]) -> UnknownModel:
    return UnknownModel(f"No worker serves {name[:256]!r}. {_choices(names)}")


def _choices(names: list[str], if_none: str = "There are no models; start a worker") -> str:
    return f"The models are: {', '.join(names)}" if names else if_none
