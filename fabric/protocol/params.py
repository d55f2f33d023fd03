"""What a chat or completions request asks for, as far as it decides how a broken answer can go on."""

from typing import Any, Self

import msgspec
from msgspec import Struct

from fabric.protocol import answer, routes

LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")
MAX_RESPONSE_ID = 128
MINIMUMS = ("min_tokens", "min_completion_tokens")


class _Fields(Struct, gc=False):
    """Any value is accepted, since it is for the engine to refuse a bad one."""

    prompt: Any = None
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
    tool_choice: Any = None
    response_format: Any = None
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

    @property
    def constrained(self) -> bool:
        """Whether the output follows a grammar, which a continuation would start from its beginning."""
        grammars = (
            *(self.ebnf, self.format, self.grammar, self.json_schema, self.regex, self.structural_tag),
            *(self.guided_choice, self.guided_grammar, self.guided_json, self.guided_regex),
            self.structured_outputs,
        )
        return (
            grammars.count(None) < len(grammars)
            or self.tool_choice not in (None, "auto", "none")
            or self.response_format not in (None, {}, {"type": "text"})
        )


_decode = msgspec.json.Decoder(_Fields).decode


class RequestParams(Struct, gc=False):
    chat: bool
    choices: int = 1
    limit: int | None = None
    """Output tokens for each choice."""
    continuable: bool = False
    """Whether the request, with text added to its prompt, asks for the rest of the same answer."""
    repeatable: bool = False
    """Whether sampling is greedy or seeded."""
    echo: bool = False
    wants_usage: bool = False

    @classmethod
    def read(cls, route: str, body: bytes) -> Self:
        chat = route == routes.CHAT
        try:
            fields = _decode(body)
        except (ValueError, RecursionError):
            fields = msgspec.convert(answer.loads_object(body), _Fields)
        prompts, textual = (1, True) if chat else _prompts(fields.prompt)
        choices = prompts * (positive(fields.n) or 1)
        searches = fields.use_beam_search or (positive(fields.best_of) or 1) > 1
        opens_own_turn = fields.add_generation_prompt is False and not fields.continue_final_message
        options = fields.stream_options
        return cls(
            chat,
            choices,
            limit=positive(fields.max_completion_tokens)
            or positive(fields.max_tokens)
            or positive(fields.n_predict),
            continuable=choices == 1 and textual and not (searches or opens_own_turn or fields.constrained),
            # To llama.cpp and Ollama a seed of -1 means a random one.
            repeatable=fields.temperature == 0 or fields.top_k == 1 or fields.seed not in (None, -1),
            echo=bool(fields.echo),
            wants_usage=isinstance(options, dict) and bool(options.get("include_usage")),
        )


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


def _prompts(prompt: object) -> tuple[int, bool]:
    """How many prompts a completions request holds, and whether they are text and not token ids."""
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return len(prompt), isinstance(prompt[0], str)
    return 1, isinstance(prompt, str)
