"""Finds out whether, and how, a model goes on from a partial answer.

Many engines answer such a request with a 200 and a new answer, and on Ollama it depends on each model's
template. So unless the engine documents it, the only way to know is to try half a word.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Literal

from fabric.fleet import Continuation
from fabric.jobs import AttemptResult, Head, Request, Resume
from fabric.protocol import answer, routes, sse
from fabric.worker.engine.call import Call, Sink
from fabric.worker.resume.resumption import Style

Mode = Literal["auto", "on", "off"]

_QUESTION = "Repeat exactly: The quick brown fox jumps over the hippopotamus."
_PREFIX = "The quick brown fox jumps over the hippopot"
_FRESH_FOR = 60.0
"""A model can be replaced under its name, and a stale yes would splice two answers."""

_BY_KIND: dict[tuple[str, str], Style | None] = {
    **{(kind, routes.CHAT): Style() for kind in ("vllm", "sglang")},
    **{(kind, routes.COMPLETIONS): Style() for kind in ("vllm", "sglang", "llama.cpp", "tgi", "fastdeploy")},
    ("ollama", routes.COMPLETIONS): None,  # it wraps the prompt in the chat template
    ("http", routes.CHAT): None,
    ("http", routes.COMPLETIONS): None,
}


class Inconclusive(Exception):
    """The engine failed during a probe."""

    def __init__(self, ending: AttemptResult) -> None:
        self.ending = ending


class Prober:
    """Remembers what probes found. Jobs that need the same one at once share it."""

    def __init__(self, run: Callable[[Call, Sink], Awaitable[AttemptResult]]) -> None:
        self._run = run
        self._styles: dict[tuple[str, str], tuple[Style | None, float]] = {}
        self._trims: dict[str, bool | None] = {}
        self._left_alone_until: dict[tuple[str, str], float] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def known(self, model: str, route: str) -> Continuation:
        if found := self._styles.get((model, route)):
            return "yes" if found[0] else "no"
        return "unknown"

    async def try_to_settle(self, model: str, route: str) -> None:
        """A probe that no answer depends on. A model that fails it, as an embedder may, gets a rest."""
        if monotonic() < self._left_alone_until.get((model, route), 0):
            return
        try:
            await self.style(model, route)
        except Inconclusive as probed:
            if probed.ending.kind == "failed":
                self._left_alone_until[model, route] = monotonic() + _FRESH_FOR

    async def style(self, model: str, route: str) -> Style | None:
        """None if the model does not continue. Raises Inconclusive."""
        async with self._locks[model]:
            style, until = self._styles.get((model, route), (None, 0.0))
            if monotonic() >= until:
                style = await self._find_style(model, route)
                self._styles[model, route] = style, monotonic() + _FRESH_FOR
                self._trims.pop(model, None)
            return style

    async def trims(self, model: str, style: Style) -> bool | None:
        """Whether the chat template drops whitespace from the end of a partial answer, if that shows.

        It does if adding some leaves the prompt no longer. Raises Inconclusive.
        """
        async with self._locks[model]:
            if model not in self._trims:
                bare, padded = [
                    (await self._ask(model, routes.CHAT, _PREFIX + tail, style.flags, count=True))[1]
                    for tail in ("", " \n \n \n \n")
                ]
                self._trims[model] = bare == padded if bare else None
            return self._trims[model]

    async def _find_style(self, model: str, route: str) -> Style | None:
        # A server that does not know the flags may refuse them, and yet continue without.
        for flags in (True, False) if route == routes.CHAT else (False,):
            text, _ = await self._ask(model, route, _PREFIX, flags)
            if text is not None:
                echoes = text.startswith(_PREFIX)
                return Style(flags, echoes) if echoes or text.startswith("am") else None
        return None

    async def _ask(
        self, model: str, route: str, prefix: str, flags: bool, *, count: bool = False
    ) -> tuple[str | None, int]:
        """The reply's text, or None if it was refused, and the prompt's length in tokens."""
        body: dict[str, object] = {"model": model, "stream": True, "temperature": 0, "max_tokens": 3}
        if route == routes.CHAT:
            body["messages"] = [
                {"role": "user", "content": _QUESTION},
                {"role": "assistant", "content": prefix},
            ]
        else:
            body["prompt"] = f"{_QUESTION}\n{prefix}"
        if flags:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if count:
            body["stream_options"] = {"include_usage": True}
        request, listener = Request(route, answer.dumps(body), model, streamed=True), _Listener()
        ending = await self._run(Call(request=request, engine_model=model), listener)
        if ending.kind not in ("done", "rejected"):
            raise Inconclusive(ending)
        return listener.answer.text if ending.kind == "done" else None, ending.input_tokens


def settled(mode: Mode, provider: str, route: str) -> bool:
    """Whether the setting or the engine's kind makes a probe needless."""
    return mode != "auto" or (provider, route) in _BY_KIND


def declared(mode: Mode, provider: str, route: str) -> Style | None:
    """How the engine continues, as far as that is known with no probe."""
    if mode == "auto":
        return _BY_KIND.get((provider, route))
    return Style() if mode == "on" else None


class _Listener:
    def __init__(self) -> None:
        self.answer = answer.Answer()
        self.trailer: Callable[[], bytes] = bytes

    def begin(self, head: Head) -> None:
        pass

    def write(self, data: bytes, resume: Resume, tokens: int) -> None:
        for _, event in sse.split(data):
            self.answer.add(sse.payload(event))
