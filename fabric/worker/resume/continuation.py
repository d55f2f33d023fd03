"""Builds the requests that ask an engine for the rest of an answer, the most faithful first."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from fabric.protocol import routes
from fabric.protocol.chat import content_text
from fabric.protocol.json import Json, as_objects
from fabric.protocol.params import LIMITS, MINIMUMS, RequestParams, positive
from fabric.worker.resume.json_check import JsonScanner
from fabric.worker.resume.prefixes import KNOWN_TAGS, PrefixStyle, assistant, continuing
from fabric.worker.resume.probe import ModelProbes, ReasoningStyle
from fabric.worker.resume.stitch import CONTENT, REASONING, ContinuationStitcher, PartialAnswer, Repeat, Track

_TAG = re.compile("|".join(re.escape(tag.strip()) for tags in KNOWN_TAGS for tag in tags))
_ALIGNMENT_WINDOW = 64
"""How many tokens an engine's ids may run ahead of its text."""


class ContinuationRequest(NamedTuple):
    request: Json
    partial: PartialAnswer
    repeats: dict[Track, str]
    """Whitespace that the engine may say again."""
    echo: str = ""
    """The prefix, if the engine starts by saying it again."""
    prompt_ids: list[int] | None = None
    """The prompt, if it is given as tokens: the engine's reply must confirm it."""
    undelivered: str = ""
    must_reason: bool = False
    checks_json: bool = False
    """Whether the grammar was left out, so that the reply must be held until it has been validated."""

    def stitcher(self, json: JsonScanner | None) -> ContinuationStitcher:
        repeats = {track: Repeat(space, optional=len(space)) for track, space in self.repeats.items()}
        if self.echo:
            repeats[CONTENT] = Repeat(self.echo, optional=len(_trailing_space(self.echo)))
        stop = self.request.get("stop")
        stops = [
            text for text in (stop if isinstance(stop, list) else [stop]) if text and isinstance(text, str)
        ]
        return ContinuationStitcher(
            self.partial,
            repeats,
            stops=stops,
            undelivered=self.undelivered,
            must_reason=self.must_reason,
            json=json,
        )


class Continuations:
    """The ways to continue one partial answer on one engine. Each is built only if the last failed."""

    def __init__(
        self, request: Json, params: RequestParams, partial: PartialAnswer, probes: ModelProbes
    ) -> None:
        self._request = {
            name: value for name, value in request.items() if name not in ("echo", "prompt_logprobs")
        }
        self._params, self._probes, self._queries = params, probes, probes.queries
        self._provider = probes.queries.provider
        self._route = routes.CHAT if params.chat else routes.COMPLETIONS
        if params.echo and (prompt := self._own_prefix()) and partial.text.startswith(prompt):
            partial = replace(partial, text=partial.text.removeprefix(prompt), tokens=partial.tokens - 1)
        self._partial = partial
        self._reasons, self._speaks = bool(partial.reasoning.strip()), bool(partial.text.strip())

    @property
    def at_limit(self) -> bool:
        """Past the default limit, the first engine was of a kind that has none."""
        tokens, limit = self._partial.tokens, self._params.limit
        return tokens >= limit if limit else tokens == self._default_limit()

    async def __aiter__(self) -> AsyncIterator[ContinuationRequest]:
        """Raises QueryFailed."""
        partial = self._partial
        if self._params.chat and not (self._reasons or self._speaks):
            # llama.cpp garbles its answer to an empty prefix, and there is nothing to be faithful to.
            blanks = {REASONING: partial.reasoning, CONTENT: partial.text}
            yield self._finish({}, replace(partial, tokens=0), repeats=blanks)
            return
        if partial.token_ids and (continuation := await self._by_token_ids(partial.token_ids)):
            yield continuation
        ways: tuple[Callable[[], Awaitable[ContinuationRequest | None]], ...]
        if self._reasons:
            ways = (self._by_reasoning_style, self._by_text_after_reasoning)
        elif self._params.chat and _TAG.match(partial.text.lstrip()):
            ways = (self._by_unparsed_reasoning,)
        else:
            ways = (self._by_text, self._by_reasoning_style)
        for way in ways:
            if continuation := await way():
                yield continuation

    async def _by_token_ids(self, ids: list[int]) -> ContinuationRequest | None:
        """The first engine's own tokens. No template or tokenizer is asked to reproduce them."""
        if not (await self._probes.takes_token_ids() and (aligned := await self._align(ids))):
            return None
        if not (prompt := await self._queries.prompt_ids(self._route, self._request)):
            return None
        style = await self._probes.reasoning_style() if self._reasons else None
        ids, undelivered = aligned
        continuation = self._with_ids(prompt + ids, replace(self._partial, tokens=len(ids), token_ids=ids))
        unproven = self._reasons and not self._speaks and style is None
        return continuation._replace(undelivered=undelivered, must_reason=unproven)

    async def _align(self, ids: list[int]) -> tuple[list[int], str] | None:
        """The ids that the delivered text needs, and the part of their last token that was not delivered.

        Ids run ahead of text, which an engine holds back while it may be the start of a stop string.
        """
        if (written := await self._queries.detokenize(ids)) is None:
            return None
        untagged, end = written, 0
        if self._params.chat:
            untagged = _TAG.sub(lambda tag: "\0" * len(tag[0]), written)
        for text in filter(str.strip, (self._partial.reasoning, self._partial.text)):
            text = text.lstrip()
            haystack = written if _TAG.search(text) else untagged
            if (start := haystack.find(text, end)) < 0:
                return None
            end = start + len(text)
        if not (ahead := len(written) - end):
            return ids, ""

        first = max(len(ids) - _ALIGNMENT_WINDOW, 0)
        window = await self._queries.detokenize(ids[first:]) or ""
        delivered, keep = window[: max(len(window) - ahead, 0)], len(ids)
        while window != delivered:
            shorter = await self._queries.detokenize(ids[first : keep - 1]) or ""
            if not shorter.startswith(delivered):
                break
            window, keep = shorter, keep - 1
        undelivered = window[len(delivered) :]
        return (ids[:keep], undelivered) if delivered and "\ufffd" not in undelivered else None

    async def _by_reasoning_style(self) -> ContinuationRequest | None:
        """Also for text alone, which some parsers take for reasoning unless it follows the tags."""
        style = (
            await self._probes.reasoning_style() if self._params.chat and not self._own_message() else None
        )
        if style is None:
            return None
        reasoning, text = self._partial.reasoning, self._partial.text
        if style.tags is None:
            field = "content" if self._speaks else "reasoning_content"
            message = assistant(text if self._speaks else "", reasoning)
            return await self._with_message(message, PrefixStyle(), field) if self._reasons else None
        return await self._with_raw_prefix(style)

    async def _by_unparsed_reasoning(self) -> ContinuationRequest | None:
        """The text holds the model's own tags, as no parser took them out. A template would rewrite them."""
        if await self._probes.takes_token_ids():
            return await self._with_raw_prefix(ReasoningStyle("token_ids"))
        return await self._by_text() if self._provider.appends_prefix_raw else None

    async def _by_text_after_reasoning(self) -> ContinuationRequest | None:
        """Leaves it to the template to render the finished reasoning, if a probe shows that it does."""
        style = (
            await self._probes.prefix_style(routes.CHAT) if self._speaks and not self._own_message() else None
        )
        if not (style and await self._probes.renders_reasoning(style)):
            return None
        return await self._with_message(assistant(self._partial.text, self._partial.reasoning), style)

    async def _by_text(self) -> ContinuationRequest | None:
        if not (style := await self._probes.prefix_style(self._route)):
            return None
        prefix = self._own_prefix() + self._partial.text
        if not self._params.chat:
            return self._finish({"prompt": prefix}, self._partial, echo=prefix if style.echoes else "")
        return await self._with_message((self._own_message() or {}) | assistant(prefix), style)

    async def _with_raw_prefix(self, style: ReasoningStyle) -> ContinuationRequest | None:
        """Appends the output so far to the rendered prompt, in the model's tags if the style has any."""
        prompt = None
        if style.by == "token_ids" and not (
            prompt := await self._queries.prompt_ids(self._route, self._request)
        ):
            return None
        text = self._partial.text
        if tags := style.tags:
            opened = tags.open_at_end_of(await self._queries.end_of_prompt(self._request, prompt))
            text = tags.around(self._partial.reasoning, text, opened=opened)
        if not prompt:
            return await self._with_message(assistant(text), PrefixStyle())
        ids = await self._queries.tokenize(text)
        partial = replace(self._partial, tokens=len(ids or ()), token_ids=ids)
        return self._with_ids(prompt + ids, partial) if ids else None

    def _with_ids(self, prompt: list[int], partial: PartialAnswer) -> ContinuationRequest:
        fields = {
            **self._provider.with_prompt_ids(prompt, chat=self._params.chat),
            **(self._provider.token_id_fields or {}),
        }
        return self._finish(fields, partial, prompt_ids=prompt)

    async def _with_message(
        self, message: Json, style: PrefixStyle, field: str | bool = True
    ) -> ContinuationRequest:
        messages = as_objects(self._request.get("messages"))
        if self._own_message():
            messages.pop()
        elif last := self._last_assistant_message():
            messages[-1] = last | {"role": self._provider.final_assistant_role}  # as it was while it was last
        track, said = (CONTENT, self._partial.text) if self._speaks else (REASONING, self._partial.reasoning)
        space = _trailing_space(said)
        return self._finish(
            continuing([*messages, message], style, field),
            replace(self._partial, token_ids=None),
            repeats={track: space} if space and await self._trims(style, space) else {},
            echo=message["content"] if style.echoes else "",
            keeps_grammar=self._in_json and await self._probes.keeps_grammar(),
        )

    async def _trims(self, style: PrefixStyle, space: str) -> bool:
        if self._provider.appends_prefix_raw:
            return False
        found = await self._probes.trims(style)
        # In doubt: a second space between words is surely a repeat, and a second line break may not be.
        return space == " " if found is None else found

    @property
    def _in_json(self) -> bool:
        return self._params.grammar == "json" and self._speaks

    def _finish(
        self,
        fields: Json,
        partial: PartialAnswer,
        *,
        repeats: dict[Track, str] | None = None,
        echo: str = "",
        prompt_ids: list[int] | None = None,
        keeps_grammar: bool = False,
    ) -> ContinuationRequest:
        request = self._request | self._limits(partial) | fields
        if checks_json := self._in_json and not keeps_grammar:
            del request["response_format"]
        if self._reasons and not self._speaks:  # the think block is open again, so its line breaks will recur
            repeats = {CONTENT: partial.text, **(repeats or {})}
        return ContinuationRequest(request, partial, repeats or {}, echo, prompt_ids, checks_json=checks_json)

    def _limits(self, partial: PartialAnswer) -> Json:
        """Never 0, which is one token to llama.cpp and no limit to Ollama."""
        limits: Json = {}
        budget = () if self._speaks else ("thinking_token_budget",)
        for names, least in (((*LIMITS, *budget), 1), (MINIMUMS, 0)):
            for name in names:
                if value := positive(self._request.get(name)):
                    limits[name] = max(value - partial.tokens, least)
        if default := self._default_limit():
            limits["max_tokens"] = positive(default - partial.tokens)
        return limits

    def _default_limit(self) -> int | None:
        default = self._provider.default_completion_limit
        return None if self._params.chat or "max_tokens" in self._request else default

    def _last_assistant_message(self) -> Json | None:
        match self._request.get("messages"):
            case [*_, {"role": "assistant"} as last] if not last.get("tool_calls"):
                return dict(last)
        return None

    def _own_message(self) -> Json | None:
        """The caller's own partial answer, if the engine took it as one."""
        continued = self._request.get("continue_final_message") or self._provider.continues_unasked
        return self._last_assistant_message() if continued else None

    def _own_prefix(self) -> str:
        """The caller's text that the answer goes on from."""
        if self._params.chat:
            return content_text((self._own_message() or {}).get("content"))
        return "".join(self._request["prompt"])


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
