"""Which API each route speaks. To add an API, write its module and list it here."""

from fabric.protocol import routes
from fabric.protocol.base import ApiFormat
from fabric.protocol.chat import ChatApi
from fabric.protocol.completions import CompletionsApi
from fabric.protocol.messages import CountTokensApi, MessagesApi
from fabric.protocol.raw import RawApi
from fabric.protocol.responses import ResponsesApi

_APIS: dict[str, ApiFormat] = {
    routes.CHAT: ChatApi(),
    routes.COMPLETIONS: CompletionsApi(),
    routes.RESPONSES: ResponsesApi(),
    routes.MESSAGES: MessagesApi(),
    routes.COUNT_TOKENS: CountTokensApi(),
}
_RAW = RawApi()


def api_for(route: str) -> ApiFormat:
    return _APIS.get(route, _RAW)
