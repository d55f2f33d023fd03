"""Finds out whether, and how, a model continues a partial answer.

Many engines answer such a request with a 200 and a new answer, and it depends on the engine's release,
its flags and the model's template. So the only way to know is to give the model half a word.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Literal, NamedTuple, TypeVar

from fabric.fleet import Continuation, ResumeSupport
from fabric.protocol import routes
from fabric.protocol.json import Json
from fabric.worker.engine.providers import SERVICE
from fabric.worker.resume.prefixes import KNOWN_TAGS, PrefixStyle, ReasoningTags, assistant, continuing
from fabric.worker.resume.queries import ModelQueries, QueryFailed, ReplyStart

T = TypeVar("T")

ContinuationMode = Literal["auto", "on", "off"]

_QUESTION = {"role": "user", "content": "Repeat exactly: The quick brown fox jumps over the hippopotamus."}
_PREFIX = "The quick brown fox jumps over the hippopot"
_THINKING = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
_FRESH_FOR = 60.0
"""For a model whose weights the engine does not tell: it can be replaced unnoticed, under the same name."""
_BACKOFF_AFTER_FAILURE = 60.0


class ReasoningStyle(NamedTuple):
    """How an engine continues partial reasoning."""

    by: Literal["token_ids", "raw_prefix", "fields"]
    """Tags and text as token ids; the same as an assistant message's content; or `reasoning_content`."""
    tags: ReasoningTags | None = None


class ModelProbes:
    """What one model of one engine can do. Each probe runs when first needed, and jobs share its result.

    The async methods raise QueryFailed. Nothing is probed with a `mode` other than "auto",
    nor on a `paired` engine, since half of a prefill/decode pair cannot answer alone.
    """

    def __init__(
        self, queries: ModelQueries, mode: ContinuationMode, *, identified: bool, paired: bool
    ) -> None:
        self.queries, self._identified = queries, identified
        self._locks: dict[str, asyncio.Lock] = {}
        self._retry_at = 0.0
        fixed: dict[str, object] = {}
        if (extends := queries.provider.extends_prompt) is not None:
            fixed[routes.COMPLETIONS] = PrefixStyle() if extends else None
        if queries.provider is SERVICE or (paired and not queries.provider.pair_continues_chat):
            fixed[routes.CHAT] = None
        elif paired:
            fixed[routes.CHAT] = PrefixStyle()
        if mode != "auto":
            fixed = dict.fromkeys(routes.WITH_CHOICES, PrefixStyle() if mode == "on" else None)
        if paired:
            fixed["trims"] = None
        if paired or mode != "auto" or queries.provider is SERVICE:
            fixed |= dict.fromkeys(("token_ids", "reasoning", "renders_reasoning", "keeps_grammar"))
        self._found: dict[str, tuple[Any, float]] = {name: (value, math.inf) for name, value in fixed.items()}

    @property
    def settled(self) -> bool:
        """Whether `settle` has nothing to do for now."""
        probes = {*routes.WITH_CHOICES, "token_ids", "reasoning", "keeps_grammar"}
        return probes <= self._found.keys() or monotonic() < self._retry_at

    def known(self, probe: str) -> Continuation:
        return "unknown" if probe not in self._found else "yes" if self._found[probe][0] else "no"

    def resumes(self) -> dict[str, ResumeSupport]:
        """As far as is known, by `jobs.Need`, and whether it takes `token_ids`."""
        text, ids = self.known(routes.CHAT), self.known("token_ids")
        reasoning: ResumeSupport = self.known("reasoning")
        by_ids = reasoning == "yes" and self._found["reasoning"][0].by == "token_ids"
        json: ResumeSupport = self.known("keeps_grammar")
        if json == "no" and "yes" in (text, ids):
            json = "best-effort"
        if reasoning == "no" and ids == "yes":  # only where the first engine told its ids too
            reasoning = "best-effort"
        media = "best-effort" if by_ids else reasoning  # a prompt with media cannot be given as token ids
        return {"text": text, "reasoning": reasoning, "json": json, "media": media, "token_ids": ids}

    async def settle(self) -> None:
        """Runs the probes ahead of need. If the model fails them, as an embedder may, this backs off."""
        try:
            for route in routes.WITH_CHOICES:
                await self.prefix_style(route)
            await self.takes_token_ids()
            await self.reasoning_style()
            await self.keeps_grammar()
        except QueryFailed as failure:
            if failure.result.kind == "failed":
                self._retry_at = monotonic() + _BACKOFF_AFTER_FAILURE

    async def prefix_style(self, route: str) -> PrefixStyle | None:
        """None if the model does not continue partial text on this route."""

        async def probe() -> PrefixStyle | None:
            # A server that does not know the flags may refuse them, and yet continue without.
            for flags in (True, False) if route == routes.CHAT else (False,):
                fields: Json = {"prompt": f"{_QUESTION['content']}\n{_PREFIX}"}
                if route == routes.CHAT:
                    fields = continuing([_QUESTION, assistant(_PREFIX)], PrefixStyle(flags))
                if sample := await self._sample(fields, route):
                    said = sample.text or sample.reasoning  # a parser may take the prefix for reasoning
                    echoes = said.startswith(_PREFIX)
                    return PrefixStyle(flags, echoes) if echoes or said.startswith("am") else None
            return None

        return await self._once(route, probe)

    async def takes_token_ids(self) -> bool:
        """Whether the engine streams token ids, and takes a prompt of them on its chat route."""

        async def probe() -> bool:
            return await self._sample_ids(_PREFIX) is not None

        return bool(await self._once("token_ids", probe))

    async def reasoning_style(self) -> ReasoningStyle | None:
        """A style passes if an open think block goes on as reasoning, and a closed one as text."""

        async def probe() -> ReasoningStyle | None:
            styles = []
            if await self.takes_token_ids():
                styles += [ReasoningStyle("token_ids", tags) for tags in KNOWN_TAGS]
            elif (prefix := await self.prefix_style(routes.CHAT)) and prefix.flags and not prefix.echoes:
                raw = self.queries.provider.appends_prefix_raw
                styles += (
                    [ReasoningStyle("raw_prefix", t) for t in KNOWN_TAGS]
                    if raw
                    else [ReasoningStyle("fields")]
                )
            for style in styles:
                opened = await self._sample_reasoning(style, _PREFIX, "")
                if opened and opened.reasoning.startswith("am") and not opened.text:
                    closed = await self._sample_reasoning(style, "I will repeat it.", _PREFIX)
                    if closed and closed.text.startswith("am") and not closed.reasoning:
                        return style
            return None

        return await self._once("reasoning", probe)

    async def renders_reasoning(self, style: PrefixStyle) -> bool:
        """Whether the template renders a partial answer's reasoning, which makes the prompt longer."""

        async def probe() -> bool:
            messages = assistant(_PREFIX), assistant(_PREFIX, "I will repeat it, word for word.")
            bare, reasoned = [await self._prompt_tokens(message, style) for message in messages]
            return 0 < bare < reasoned

        return bool(await self._once("renders_reasoning", probe))

    async def keeps_grammar(self) -> bool:
        """Whether a schema is enforced from the middle of the JSON on. Only then does the word end in Z."""

        async def probe() -> bool:
            if not (style := await self.prefix_style(routes.CHAT)):
                return False
            schema = {
                "type": "object",
                "properties": {"text": {"const": f"{_PREFIX}Z"}},
                "required": ["text"],
            }
            grammar = {
                "response_format": {"type": "json_schema", "json_schema": {"name": "probe", "schema": schema}}
            }
            sample = await self._sample(
                continuing([_QUESTION, assistant(f'{{"text": "{_PREFIX}')], style) | grammar
            )
            return bool(sample and sample.text.startswith("Z"))

        return bool(await self._once("keeps_grammar", probe))

    async def trims(self, style: PrefixStyle) -> bool | None:
        """Whether the template drops whitespace from the end of a partial answer, if that shows."""

        async def probe() -> bool | None:
            messages = assistant(_PREFIX), assistant(f"{_PREFIX} \n \n \n \n")
            bare, padded = [await self._prompt_tokens(message, style) for message in messages]
            return bare == padded if bare else None

        return await self._once("trims", probe)

    async def _once(self, name: str, probe: Callable[[], Awaitable[T]]) -> T:
        async with self._locks.setdefault(name, asyncio.Lock()):
            if name not in self._found or monotonic() >= self._found[name][1]:
                self._found[name] = await probe(), math.inf if self._identified else monotonic() + _FRESH_FOR
            found: T = self._found[name][0]
            return found

    async def _sample_reasoning(self, style: ReasoningStyle, reasoning: str, text: str) -> ReplyStart | None:
        if style.tags is None:
            field = "content" if text else "reasoning_content"
            return await self._sample(
                continuing([_QUESTION, assistant(text, reasoning)], PrefixStyle(), field) | _THINKING
            )
        prefix = style.tags.around(reasoning, text)
        if style.by == "token_ids":
            return await self._sample_ids(prefix)
        return await self._sample(continuing([_QUESTION, assistant(prefix)], PrefixStyle()) | _THINKING)

    async def _sample_ids(self, prefix: str) -> ReplyStart | None:
        """Continues the prefix, given as token ids. None unless the engine says that it used them."""
        queries = self.queries
        fields: Json = {"messages": [_QUESTION], **_THINKING}
        prompt = await self._once("prompt", lambda: queries.prompt_ids(routes.CHAT, self._request(fields)))
        if not (prompt and (output := await queries.tokenize(prefix))):
            return None
        fields |= queries.provider.token_id_fields or {}
        sample = await self._sample(fields | queries.provider.with_prompt_ids(prompt + output, chat=True))
        return sample if sample and sample.prompt_ids == prompt + output else None

    async def _prompt_tokens(self, message: Json, style: PrefixStyle) -> int:
        sample = await self._sample(
            continuing([_QUESTION, message], style) | {"stream_options": {"include_usage": True}}
        )
        return sample.prompt_tokens if sample else 0

    async def _sample(self, fields: Json, route: str = routes.CHAT) -> ReplyStart | None:
        return await self.queries.sample(route, self._request(fields))

    def _request(self, fields: Json) -> Json:
        return {"model": self.queries.model, "stream": True, "temperature": 0, "max_tokens": 3} | fields
