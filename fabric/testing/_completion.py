"""One request's work, whichever API it came by: the prompt, and each choice's tokens."""

import itertools
import json
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

from fabric.testing import _dialects, _model, _template, _text, _tokenizer, _word_ids
from fabric.testing._model import CallSlot, Field, OpenTurn, Outline, Section, Token
from fabric.testing._types import ErrorStatus, Settings

PROBE = "The quick brown fox jumps over the hippopot"
"""A worker asks for the rest of this to learn whether, and how, an engine continues an answer."""

_random = random.Random()  # its own: a test that seeds `random` must not make sampling repeat


def random_id(prefix: str) -> str:
    return f"{prefix}{_random.getrandbits(128):032x}"


class Decoded(NamedTuple):
    """One choice. Its tokens may be made as they are read, and so can be read only once."""

    tokens: Iterable[Token]
    length: int
    finish_reason: str
    stop_string: str | None = None


class Completion:
    """`body` is a chat request, or with `chat=False` a text completion's."""

    def __init__(self, engine: Settings, body: dict[str, Any], *, chat: bool = True, probe: bool = False):
        self._engine, self._body, self._chat = engine, body, chat
        self._subword = engine.tokenizer == "subword"
        self._limit = _dialects.token_limit(engine, body)
        self._tools = _tools_to_call(engine, body) if chat else []
        self._given_ids = self._ids_in_request()
        self.prompt, self.prefix = self._plain_prompt()
        """The prompt without its template, for the prefix cache; and the content that is continued."""
        self._read_prompt()
        turn = OpenTurn(self._turn)
        outline = self._outline(turn)
        if probe:
            self.choices = [self._answer_probe(turn, outline)]
        else:
            sections = outline.rest_of(turn)
            self.choices = [self._decode(sections, self._stem(turn, n)) for n in range(body.get("n") or 1)]
        self.completion_tokens = sum(choice.length for choice in self.choices)

    def prompt_ids(self) -> list[int]:
        return self._given_ids or _tokenizer.encode(self._rendered)

    def _ids_in_request(self) -> list[int] | None:
        engine, body = self._engine, self._body
        if not self._chat:
            ids = body["prompt"]
            return ids if isinstance(ids, list) and ids and isinstance(ids[0], int) else None
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if ids is None or engine.kind != "vllm" or not engine.takes_token_ids:
            return None
        if body.get("echo") or body.get("return_prompt_text") or _template.has_media(body):
            return None
        if not (isinstance(ids, list) and set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) < 2**32):
            raise ErrorStatus("prompt_token_ids must be a non-empty list of ids in the vocabulary")
        return ids

    def _plain_prompt(self) -> tuple[str, str]:
        if not self._chat:
            return "" if self._given_ids else str(self._body["prompt"]), ""
        messages = self._body["messages"]
        contents = [_template.text_of(message.get("content")) for message in messages]
        if not _template.continues(self._engine, self._body):
            return "".join(contents), ""
        reasoning = _template.reasoning_of(self._engine, messages[-1])
        return "".join([*contents[:-1], reasoning, contents[-1]]), contents[-1]

    def _read_prompt(self) -> None:
        """Finds the history, the question and the assistant's turn so far, and counts the prompt's tokens."""
        self._rendered = _template.render(self._engine, self._body) if self._chat else self.prompt
        prompt, word_ids = self._rendered, list[int]()
        if ids := self._given_ids:
            first_word = next(
                (n for n, token in enumerate(ids) if token >= _tokenizer.FIRST_WORD_ID), len(ids)
            )
            prompt, word_ids = _tokenizer.decode(ids[:first_word]), ids[first_word:]
        if self._chat:
            self._history, turn = _template.split(prompt)
            self._question = _template.question_in(self._history)
        else:
            self._history, turn = _text.split_prompt(prompt) if self._engine.continues else (prompt, "")
            self._question = self._history
        self._turn = _word_ids.spell(turn, word_ids, self._question, self._tools)

        self.prompt_tokens = _tokenizer.estimate(self.prompt)
        if self._subword:
            self.prompt_tokens = len(self.prompt_ids())
        elif ids:  # the template is not counted, and so only the ids that follow it are added
            self.prompt_tokens += max(len(ids) - len(_tokenizer.encode(self._rendered)), 0)

    def _outline(self, turn: OpenTurn) -> Outline:
        engine, body = self._engine, self._body
        may_think = self._chat and _template.thinking_allowed(body)
        thoughts = engine.reasoning if may_think else 0
        total = engine.length
        if self._limit and not self._subword:  # the answer runs to the limit, wherever it starts
            total = turn.thoughts + turn.words + self._limit
            thoughts = max(thoughts, turn.thoughts) if turn.empty or turn.thinking else turn.thoughts
        thoughts = min(thoughts, total)
        schema = (body.get("response_format") or {}).get("type", "text") != "text"
        content: Field = "content"
        if engine.kind == "sglang" and may_think:
            schema = schema and not turn.thought_closed
            if engine.reasoning and not (turn.empty or turn.thinking or turn.thought_closed):
                content = "reasoning"  # its parser waits for a closing tag that never comes
        return Outline(
            thoughts=thoughts,
            words=total - thoughts,
            tools=self._tools,
            preamble=engine.preamble,
            schema=schema,
            grammar_restarts=engine.kind != "llama.cpp",
            parses_open_call=engine.kind == "llama.cpp",
            content_field=content,
        )

    def _stem(self, turn: OpenTurn, choice: int) -> str:
        engine = self._engine
        greedy, seed = self._body.get("temperature") == 0, self._body.get("seed")
        if greedy or seed is not None:
            context = self._history if self._subword else ""
            writer = _text.ANY_ENGINE
            sample = _text.digest(f"{engine.weights} {greedy or (seed, choice)}{context}")
        else:
            writer, sample = engine.name, f"{_random.getrandbits(16):04x}"
        own = _text.digest(self._question) + sample
        begun = _text.mark_begun(turn.half_word)
        # Greedy subword answers ignore the mark so far, so that other weights or another prompt show.
        known = "" if greedy and self._subword else turn.mark
        return _text.stem(writer, begun + (known or own)[len(begun) :])

    def _decode(self, sections: list[Section], stem: str) -> Decoded:
        tokens: Iterable[Token]
        finish = "tool_calls" if any(isinstance(section.field, CallSlot) for section in sections) else None
        if self._subword:
            tokens = [token for section in sections for token in _model.subword_tokens(section, stem)]
            if self._limit and len(tokens) > self._limit:
                tokens, finish = tokens[: self._limit], "length"
            choice = Decoded(tokens, len(tokens), finish or "stop")
        else:
            tokens = itertools.chain.from_iterable(
                _word_ids.word_tokens(section, stem) for section in sections
            )
            finish = finish or ("length" if self._limit else "stop")
            choice = Decoded(tokens, sum(map(_word_ids.word_count, sections)), finish)
        if stop := self._body.get("stop"):
            choice = _stopped(choice, [stop] if isinstance(stop, str) else stop, self._engine.kind == "vllm")
        if self._tools and self._engine.kind == "ollama":
            choice = choice._replace(tokens=_with_whole_calls(choice.tokens))
        return choice

    def _answer_probe(self, turn: OpenTurn, outline: Outline) -> Decoded:
        thinks = turn.thinking or (turn.empty and outline.thoughts)
        continued = self._turn if self._chat else self._history if self._engine.continues else ""
        if self._given_ids and not self._chat:
            continued = _tokenizer.decode(self._given_ids)
        text = "amus." if continued.endswith(PROBE) else "The quick brown"
        if outline.schema and not thinks:
            text = _forced_json(self._body, "" if outline.grammar_restarts else turn.written)
        tokens = _model.subwords("reasoning" if thinks else outline.content_field, text)[: self._limit]
        return Decoded(tokens, len(tokens), "length")


def _forced_json(body: dict[str, Any], written: str) -> str:
    """The rest of the one object that a probe's schema allows: it fixes each property with `const`."""
    properties = body["response_format"].get("json_schema", {}).get("schema", {}).get("properties", {})
    return json.dumps({name: rule.get("const") for name, rule in properties.items()}).removeprefix(written)


def _tools_to_call(engine: Settings, body: dict[str, Any]) -> list[str]:
    choice = body.get("tool_choice")
    if not body.get("tools") or choice == "none":
        return []
    since_user = itertools.takewhile(lambda message: message["role"] != "user", reversed(body["messages"]))
    rounds = sum(role == "tool" for role, _ in itertools.groupby(message["role"] for message in since_user))
    if rounds >= engine.tool_rounds:
        return []
    if isinstance(choice, dict):
        return [choice["function"]["name"]]
    names = [tool["function"]["name"] for tool in body["tools"]]
    calls = 1 if body.get("parallel_tool_calls") is False else engine.tool_calls
    return [names[(rounds * calls + call) % len(names)] for call in range(calls)]


def _stopped(choice: Decoded, stops: list[str], fixed_lag: bool) -> Decoded:
    """Ends a choice at its first stop string, and delays the text that might turn out to start one.

    With `fixed_lag`, as in vLLM, that is always the last characters, whatever they are.
    """
    tokens: list[Token] = []
    lag = max(map(len, stops)) - 1
    for field, group in itertools.groupby(choice.tokens, lambda token: token[0]):
        held = ""
        for _, text, token in group:
            held += text
            if found := [(held.index(stop), stop) for stop in stops if stop and stop in held]:
                place, stop = min(found)
                tokens.append((field, held[:place], token))
                return Decoded(tokens, len(tokens), "stop", stop)
            free = max(len(held) - lag, 0)
            while not fixed_lag and free < len(held) and not any(s.startswith(held[free:]) for s in stops):
                free += 1
            tokens.append((field, held[:free], token))
            held = held[free:]
        tokens[-1] = (field, tokens[-1][1] + held, tokens[-1][2])
    return choice._replace(tokens=tokens)


def _with_whole_calls(tokens: Iterable[Token]) -> list[Token]:
    """Ollama sends nothing of a tool call until it has all of it."""
    merged: list[Token] = []
    for field, group in itertools.groupby(tokens, lambda token: token[0]):
        run = list(group)
        if isinstance(field, CallSlot):
            merged += [(None, "", token) for _, _, token in run[:-1]]
            run = [(field, "".join(text for _, text, _ in run), run[-1][2])]
        merged += run
    return merged
