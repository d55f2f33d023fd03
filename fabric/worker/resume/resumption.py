"""Works out, from nothing but a job's request and its output so far, what to ask the next engine."""

from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from fabric.protocol import answer, sse
from fabric.protocol.params import LIMITS, MINIMUMS, RequestParams, positive
from fabric.worker.resume.progress import Progress
from fabric.worker.resume.stitch import (
    CONTENT,
    ContinuedSeam,
    Json,
    Repeat,
    Seam,
    Track,
    pieces,
    text_offsets,
)

_DEFAULT_LIMIT = {"vllm": 16, "sglang": 16}
"""For a completions request that names none. Other engines go on to the end of their context."""

_ALWAYS_PREFILLS = ("llama.cpp", "ollama", "tgi")
"""These continue a final assistant message without being told to."""


class Style(Struct, frozen=True):
    """How an engine continues a partial answer."""

    flags: bool = True
    """Whether it accepts `continue_final_message` and `add_generation_prompt`."""
    echoes: bool = False
    """Whether its reply starts with the partial answer."""


class Resumption:
    """One job's way on. Without `delivered` output there is nothing to resume, and no need for this."""

    def __init__(self, ask: RequestParams, body: bytes, delivered: bytes, provider: str) -> None:
        self._ask, self._body, self._provider = ask, body, provider
        self._request = answer.loads_object(body)
        self._tracks: dict[int, dict[Track, list[str]]] = {}
        self._first_offset: int | None = None
        self.progress = Progress(ask)
        for _, event in sse.split(delivered):
            self._add(sse.payload(event))

        text = self._tracks.get(0, {}).get(CONTENT, [])
        echoed = self._prompt() if ask.echo else ""
        self.text = "".join(text).removeprefix(echoed)
        """What the first choice has generated."""
        self._tokens = self.progress.tokens - (bool(echoed) and text[:1] == [echoed])
        self._length = sum(map(len, text))
        self._implied_limit = None
        if not ask.chat and "max_tokens" not in self._request:
            self._implied_limit = _DEFAULT_LIMIT.get(provider)

    @property
    def finished(self) -> bool:
        limit = self._ask.limit or self._implied_limit
        return self.progress.resume == "finished" or (self.progress.plain and self._tokens == limit)

    def replay(self) -> tuple[bytes, Seam]:
        """The request as it was, and the seam that checks its answer against what was delivered."""
        repeats = {
            index: {track: Repeat("".join(text)) for track, text in tracks.items()}
            for index, tracks in self._tracks.items()
        }
        return self._body, Seam(self.progress.identity(), repeats, self.progress.ended)

    def continuation(self, style: Style, *, trims: bool) -> tuple[bytes, Seam]:
        """A request for the rest. An engine that `trims` the partial answer will say its whitespace again."""
        request = self._request | self._limits()
        request.pop("echo", None)
        request.pop("prompt_logprobs", None)
        prefix = self._prompt() + self.text
        if not self._ask.chat:
            request["prompt"] = prefix
        elif prefix.strip() if trims else prefix:  # llama.cpp garbles its answer to an empty one
            request["messages"] = self._messages()
            if style.flags:
                request |= {"continue_final_message": True, "add_generation_prompt": False}

        whitespace = prefix[len(prefix.rstrip()) :]
        if style.echoes:
            repeat = Repeat(prefix, optional=len(whitespace))
        else:
            repeat = Repeat(whitespace, optional=len(whitespace)) if trims else Repeat("")
        stop = request.get("stop")
        return answer.dumps(request), ContinuedSeam(
            self.progress.identity(),
            repeat,
            text=self.text,
            tokens=self._tokens,
            stops=[s for s in (stop if isinstance(stop, list) else [stop]) if s and isinstance(s, str)],
            offset=None if self._first_offset is None else self._first_offset + self._length,
        )

    def _add(self, payload: bytes | None) -> None:
        if not payload:
            return
        if payload.strip() == sse.DONE:
            self.progress.close()
            return
        try:
            self.progress.add(answer.parse(payload), payload)
        except msgspec.ValidationError:
            self.progress.add_unreadable()
            return
        except ValueError:  # a keep-alive with words in it
            return
        for choice in answer.loads(payload).get("choices") or ():
            tracks = self._tracks.setdefault(choice.get("index") or 0, defaultdict(list))
            for track, holder, key in pieces(choice):
                if holder[key]:
                    tracks[track].append(holder[key])
            if self._first_offset is None:
                self._first_offset = next(iter(text_offsets(choice)), None)

    def _limits(self) -> Json:
        """Never 0, which is one token to llama.cpp and no limit to Ollama."""
        limits: Json = {}
        for names, least in ((LIMITS, 1), (MINIMUMS, 0)):
            for name in names:
                if value := positive(self._request.get(name)):
                    limits[name] = max(value - self._tokens, least)
        if self._implied_limit:
            # Past it, the first engine was of a kind that has no such default.
            limits["max_tokens"] = positive(self._implied_limit - self._tokens)
        if self._provider == "ollama" and "max_completion_tokens" in limits:
            limits["max_tokens"] = limits["max_completion_tokens"]
        return limits

    def _prompt(self) -> str:
        """The caller's text that the answer goes on from."""
        if self._ask.chat:
            return answer.words(own.get("content")) if (own := self._own_prefix()) else ""
        return "".join(self._request["prompt"]) if self._ask.continuable else ""

    def _last_assistant_message(self) -> Json | None:
        match self._request.get("messages"):
            case [*_, {"role": "assistant"} as last] if not last.get("tool_calls"):
                return dict(last)
        return None

    def _own_prefix(self) -> Json | None:
        """The caller's own partial answer, if the engine took it as one."""
        prefills = self._request.get("continue_final_message") or self._provider in _ALWAYS_PREFILLS
        return self._last_assistant_message() if prefills else None

    def _messages(self) -> list[Any]:
        given = self._request.get("messages")
        messages = list(given) if isinstance(given, list) else []
        if own := self._own_prefix():
            return [*messages[:-1], own | {"content": self._prompt() + self.text}]
        if self._provider == "sglang" and (last := self._last_assistant_message()):
            messages[-1] = last | {"role": "user"}  # as SGLang did itself while it was the last
        return [*messages, {"role": "assistant", "content": self.text}]
