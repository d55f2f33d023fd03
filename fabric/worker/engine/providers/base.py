"""What a worker assumes of any OpenAI-style server. Each kind of engine overrides where it differs."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct

from fabric.errors import InvalidRequest
from fabric.fleet import Role
from fabric.protocol.json import Json, as_string
from fabric.protocol.params import positive
from fabric.worker.engine.pages import NO_SUCH_ROUTE, TIMEOUT, Pages
from fabric.worker.engine.pairing import Leg, Pairing


class ModelInfo(Struct, frozen=True):
    weights: str = ""
    """What identifies its weights, such as a path or a digest. Empty if the engine does not tell."""
    context_length: int | None = None
    loaded: bool = False
    """Whether it is known to be in memory, so that a probe would load nothing."""
    request_name: str = ""
    """What a request must call it, if that is not its listed name."""


class Provider:
    """Holds no state: one instance serves all engines of its kind."""

    name: ClassVar[str] = "openai"
    owned_by: ClassVar[str | None] = None
    """What its /v1/models gives as each model's owner, in lower case."""
    assumed_slots: ClassVar[int] = 8
    health_timeout: ClassVar[float] = TIMEOUT
    swaps_models: ClassVar[bool] = False
    preloads_models: ClassVar[bool] = False
    """Whether every model that it lists is in memory."""
    buffers_tool_calls: ClassVar[bool] = False
    """Whether it sends nothing while it writes a tool call."""
    checks_model_name: ClassVar[bool] = True
    """False if it answers whichever model a request names."""
    completes_at_limit: ClassVar[bool] = False
    """Whether it ends a Responses stream with `response.completed` even at the token limit."""
    schema_needs_chat: ClassVar[bool] = False
    """Whether its Responses and Messages routes ignore a JSON schema, which its chat route obeys."""
    sends_timings: ClassVar[bool] = False
    """Whether a stream's last chunk has token counts unasked. Asking for usage would move them off it."""
    abort_reasons: ClassVar[tuple[str, ...]] = ("abort", "aborted", "cancelled", "error")

    # What resuming must know and no probe can tell. See worker/resume/probe.py for the rest.
    extends_prompt: ClassVar[bool | None] = None
    """Whether /v1/completions gives the prompt to the model unchanged. None if that must be probed."""
    default_completion_limit: ClassVar[int | None] = None
    """The token limit of a completions request that names none."""
    continues_unasked: ClassVar[bool] = False
    """Whether it continues a final assistant message without `continue_final_message`."""
    final_assistant_role: ClassVar[str] = "assistant"
    """The role that it gives a final assistant message which it does not continue."""
    appends_prefix_raw: ClassVar[bool] = False
    """Whether a partial answer is appended to the rendered prompt, untouched by the chat template."""
    pair_continues_chat: ClassVar[bool] = False
    """Whether a prefill/decode pair continues a chat. Half a pair cannot answer a probe."""
    token_id_fields: ClassVar[Mapping[str, object] | None] = None
    """The request fields that make it stream `token_ids`, if it has any. See `with_prompt_ids`."""

    async def recognises(self, pages: Pages, listed: list[Json]) -> bool:
        return any(str(entry.get("owned_by")).lower() == self.owned_by for entry in listed)

    async def slots(self, pages: Pages) -> object:
        """How many calls it runs at once, if it tells."""
        return None

    async def models(self, pages: Pages, listed: dict[str, Json]) -> dict[str, ModelInfo]:
        """What is known of each model, given its entry in /v1/models."""
        return {name: listed_model(entry, loaded=self.preloads_models) for name, entry in listed.items()}

    async def is_healthy(self, pages: Pages) -> bool:
        status = (await pages.get("/health", self.health_timeout)).status
        if status in NO_SUCH_ROUTE or 300 <= status < 500:  # a proxy or a hosted API may expose only /v1
            status = (await pages.get("/v1/models")).status
        return status in (200, 429)  # a rate limit is no sickness, and jobs heed its Retry-After

    def request_body(self, route: str, body: bytes) -> bytes:
        """A request's body, with any field that this engine would ignore renamed to one that it reads."""
        return body

    async def is_asleep(self, pages: Pages) -> bool | None:
        """Whether it has put its weights aside, and starts no request. None if it cannot tell."""
        return None

    async def generates(self, pages: Pages) -> bool:
        """A deeper check, for an engine whose health check passes while its core is frozen."""
        return True

    def with_prompt_ids(self, ids: list[int], *, chat: bool) -> Json:
        """The request fields that replace the prompt with these tokens. Needs `token_id_fields`."""
        raise NotImplementedError

    async def pairing(self, pages: Pages, role: Role, overrides: Mapping[str, str]) -> Pairing:
        """What to advertise as half of a pair: what the engine tells, and `--peer` for the rest."""
        raise InvalidRequest(
            f"--role {role} needs vLLM, SGLang or FastDeploy, and this engine is {self.name}"
        )

    def leg_request(self, leg: Leg, route: str, body: bytes) -> tuple[bytes, dict[str, str]]:
        """The body and the extra headers for one leg of a pair. Needs `pairing`."""
        raise NotImplementedError


def listed_model(entry: Json, *, loaded: bool) -> ModelInfo:
    """From the fields that vLLM adds to /v1/models, which several other servers have adopted."""
    length = positive(entry.get("max_model_len") or entry.get("context_length"))
    return ModelInfo(as_string(entry.get("root")), length, loaded)
