"""The parameters of a chat or completions request that decide how its answer can be resumed."""

from typing import Any, Literal, Self

import msgspec
from msgspec import Raw, Struct

from fabric.protocol import routes
from fabric.protocol.body import has_many_items, peek
from fabric.protocol.json import Json, as_object

Grammar = Literal["json", "other"]

LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")
MAX_RESPONSE_ID = 128
MINIMUMS = ("min_tokens", "min_completion_tokens")


_ABSENT = Raw(b"null")
_MEDIA = (b'"image_url"', b'"input_audio"', b'"audio_url"', b'"video_url"', b'"image_embeds"')


class _Fields(Struct, gc=False):
    """Any value is accepted, since it is for the engine to refuse a bad one. Large ones stay unparsed."""

    prompt: Raw = _ABSENT
    n: Any = None
    best_of: Any = None
    use_beam_search: Any = None
    max_completion_tokens: Any = None
    max_tokens: Any = None
    n_predict: Any = None
    temperature: Any = None
    top_k: Any = None
    seed: Any = None
    echo: Any = None
    stream_options: Any = None
    add_generation_prompt: Any = None
    continue_final_message: Any = None
    include_reasoning: Any = None
    return_token_ids: Any = None
    tool_choice: Any = None
    response_format: Any = None
    # Ways to give the prompt as tokens, which override `messages`.
    input_ids: Raw = _ABSENT
    prompt_token_ids: Raw = _ABSENT
    kv_transfer_params: Raw = _ABSENT
    # Each engine has its own names for a grammar.
    ebnf: Any = None
    format: Any = None
    grammar: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    json_schema: Any = None
    regex: Any = None
    structural_tag: Any = None
    structured_outputs: Any = None

    def kind_of_grammar(self) -> Grammar | None:
        others = (
            *(self.ebnf, self.format, self.grammar, self.json_schema, self.regex, self.structural_tag),
            *(self.guided_choice, self.guided_grammar, self.guided_json, self.guided_regex),
            self.structured_outputs,
        )
        if others.count(None) < len(others) or self.tool_choice not in (None, "auto", "none"):
            return "other"
        if self.response_format in (None, {}, {"type": "text"}):
            return None
        return (
            "json"
            if as_object(self.response_format).get("type") in ("json_object", "json_schema")
            else "other"
        )


class _Counts(Struct, gc=False):
    """What is read of a body with many items. None of these can hold them, as a field of any type could."""

    prompt: Raw = _ABSENT
    n: float | None = None
    max_completion_tokens: float | None = None
    max_tokens: float | None = None
    n_predict: float | None = None
    echo: bool | None = None


_decode = msgspec.json.Decoder(_Fields).decode
_decode_counts = msgspec.json.Decoder(_Counts).decode


class RequestParams(Struct, gc=False):
    chat: bool
    choices: int = 1
    limit: int | None = None
    """Output tokens for each choice."""
    continuable: bool = False
    """Whether the request, with its output so far added to its prompt, asks for the rest of that answer."""
    grammar: Grammar | None = None
    """What constrains the text. Most engines would start it from its beginning in a continuation."""
    repeatable: bool = False
    """Whether sampling is greedy or seeded."""
    echo: bool = False
    wants_usage: bool = False
    wants_token_ids: bool = False
    usage_request: Json | None = None
    """If it does not ask for usage: the fields that would, with no other effect."""

    @classmethod
    def read(cls, route: str, body: bytes) -> Self:
        chat = route == routes.CHAT
        try:
            if unparsed := has_many_items(body):
                fields = _Fields(**msgspec.structs.asdict(peek(_decode_counts, body)))
            else:
                fields = peek(_decode, body)
        except (ValueError, RecursionError):  # NaN, say. Nothing is known of it, so it is never resumed.
            return cls(chat)
        prompts, textual = (1, True) if chat else _prompts(fields.prompt)
        choices = prompts * (positive(fields.n) or 1)
        searches = fields.use_beam_search or (positive(fields.best_of) or 1) > 1
        opens_own_turn = fields.add_generation_prompt is False and not fields.continue_final_message
        has_tokens = not fields.input_ids == fields.prompt_token_ids == fields.kv_transfer_params == _ABSENT
        hides_output = fields.include_reasoning is False
        options = as_object(fields.stream_options)
        may_ask = not (unparsed or options.get("include_usage") or (fields.stream_options and not options))
        kept = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
        return cls(
            chat,
            choices,
            limit=positive(fields.max_completion_tokens)
            or positive(fields.max_tokens)
            or positive(fields.n_predict),
            continuable=choices == 1
            and textual
            and not (searches or opens_own_turn or has_tokens or hides_output or unparsed),
            grammar=fields.kind_of_grammar(),
            # To llama.cpp and Ollama a seed of -1 means a random one.
            repeatable=fields.temperature == 0 or fields.top_k == 1 or fields.seed not in (None, -1),
            echo=bool(fields.echo),
            wants_usage=bool(options.get("include_usage")),
            wants_token_ids=bool(fields.return_token_ids),
            usage_request={"stream_options": kept | {"include_usage": True}} if may_ask else None,
        )


def has_media(chat_body: bytes) -> bool:
    """Whether a chat request holds an image, audio or video. In a prompt, the quotes would be escaped."""
    return any(part in chat_body for part in _MEDIA)


def json_schema(request: Json) -> object:
    """The schema that a request with a JSON grammar names, or else that of any object."""
    response_format = as_object(request.get("response_format"))
    schema = as_object(response_format.get("json_schema")).get("schema", response_format.get("schema"))
    return {"type": "object"} if schema is None else schema


class _Turn(Struct, gc=False):
    previous_response_id: str | None = None


def previous_response_id(body: bytes) -> str | None:
    """The stored reply that a Responses request goes on from. The engine judges a malformed body."""
    if b'"previous_response_id"' not in body:
        return None
    try:
        return (msgspec.json.decode(body, type=_Turn).previous_response_id or "")[:MAX_RESPONSE_ID] or None
    except (ValueError, RecursionError):
        return None


def positive(value: object) -> int | None:
    """The value as a count. Engines take 0 and -1 to mean that there is no limit."""
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**63 else None


def _prompts(raw: Raw) -> tuple[int, bool]:
    """How many prompts a completions request holds, and whether they are text and not token ids."""
    if bytes(memoryview(raw)[:1]) != b"[":
        return 1, bytes(memoryview(raw)[:1]) == b'"'
    items = bytes(raw)[1:].lstrip()  # counted and not parsed, since there may be millions
    if items.startswith(b'"'):
        return items.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') // 2, True
    return items.count(b"[") or 1, False
