"""Joins a new attempt's chunks to the answer that the reader already has."""

from collections.abc import Iterator
from typing import Any

from fabric.jobs import AttemptResult
from fabric.worker.engine.faults import Stop
from fabric.worker.resume.progress import TEXTS

Track = tuple[str, int]
"""One growing text of a choice: a field's name, and the index of its tool call or else -1."""

CONTENT: Track = ("content", -1)
Json = dict[str, Any]


def pieces(choice: Json) -> Iterator[tuple[Track, Json, str]]:
    """Each piece of text in a choice: its track, and the object and key that hold it."""
    if isinstance(choice.get("text"), str):
        yield CONTENT, choice, "text"
    delta = choice.get("delta") or {}
    for name in TEXTS:
        if isinstance(delta.get(name), str):
            yield (name, -1), delta, name
    for call in _calls(delta):
        function = call.get("function")
        for name in ("name", "arguments"):
            if isinstance(function, dict) and isinstance(function.get(name), str):
                yield (name, call["index"]), function, name


def _calls(delta: Json) -> list[Json]:
    calls = delta.get("tool_calls")
    if not isinstance(calls, list):
        return []
    return [call for call in calls if isinstance(call, dict) and isinstance(call.get("index"), int)]


class Repeat:
    """Text that the engine is about to say again. Its last `optional` characters may not come."""

    def __init__(self, text: str, optional: int = 0) -> None:
        self._text, self._at, self._required = text, 0, len(text) - optional

    @property
    def due(self) -> bool:
        return self._at < self._required

    def strip(self, piece: str) -> str:
        """What is new in the next piece. Raises Stop if it departs from the text."""
        same = 0
        for said, again in zip(self._text[self._at : self._at + len(piece)], piece, strict=False):
            if said != again:
                break
            same += 1
        self._at += same
        if same < len(piece):
            if self.due:
                raise diverged()
            self._at = len(self._text)
        return piece[same:]


class Seam:
    """Gives every chunk the first attempt's id, and takes out what the reader has had.

    That is the role, and `repeats`: for a replay everything, and for a continuation at most an echoed
    prefix or its trailing whitespace. `ended` are the choices whose finish reason was delivered.
    """

    def __init__(self, identity: Json, repeats: dict[int, dict[Track, Repeat]], ended: set[int]) -> None:
        self._identity, self._repeats, self._ended = identity, repeats, frozenset(ended)
        self._finishing = False
        self.heard = False
        """Whether the engine has produced any text, new or not."""
        self.stopped = False
        """Whether the answer has ended here although the engine goes on."""

    def join(self, chunk: Json) -> Json | None:
        """The chunk as the reader should get it, if at all. Raises Stop if the answers differ."""
        if choices := chunk.get("choices"):
            chunk["choices"] = [choice for choice in choices if self._join_choice(choice)]
            if not chunk["choices"] and not (self._finishing and chunk.get("usage")):
                return None
        return chunk | self._identity

    def _join_choice(self, choice: Json) -> bool:
        index, delta = choice.get("index") or 0, choice.get("delta") or {}
        if index not in self._repeats:  # the reader has seen nothing of this one
            return True
        repeats = self._repeats[index]
        delta.pop("role", None)
        new = repeated = False
        for track, holder, key in pieces(choice):
            if piece := holder[key]:
                self.heard = True
                holder[key] = repeats[track].strip(piece) if track in repeats else piece
                new, repeated = new or bool(holder[key]), repeated or holder[key] != piece
        if delta.get("tool_calls") and any(call >= 0 for _, call in repeats):
            _drop_known_calls(delta, repeats)

        finishes, behind = bool(choice.get("finish_reason")), any(text.due for text in repeats.values())
        if (behind and (new or finishes)) or (new and index in self._ended):
            raise diverged()
        self._finishing |= finishes
        if index in self._ended:
            return False
        return (
            new or finishes or (not (behind or repeated) and any([*delta.values(), choice.get("logprobs")]))
        )


class ContinuedSeam(Seam):
    """For an engine that takes the delivered `text`, of `tokens` tokens, as part of its prompt."""

    def __init__(
        self, identity: Json, repeat: Repeat, *, text: str, tokens: int, stops: list[str], offset: int | None
    ) -> None:
        super().__init__(identity, {0: {CONTENT: repeat}}, set())
        self._tokens, self._offset = tokens, offset
        self._shift: int | None = None
        self._stops = stops
        self._reach = max(map(len, stops), default=1) - 1
        self._before, self._after = text[max(len(text) - self._reach, 0) :], ""

    def join(self, chunk: Json) -> Json | None:
        if isinstance(usage := chunk.get("usage"), dict):
            self._count_whole_job(usage)
        return super().join(chunk)

    def _join_choice(self, choice: Json) -> bool:
        if self.stopped or not super()._join_choice(choice):
            return False
        if len(self._after) < self._reach:
            self._stop_across(choice)
        if self._offset is not None and (offsets := text_offsets(choice)):
            if self._shift is None:
                self._shift = self._offset - offsets[0]
            offsets[:] = [offset + self._shift for offset in offsets]
        return True

    def _stop_across(self, choice: Json) -> None:
        """An engine looks for stop strings only in its own output, so it misses one that spans the seam."""
        for track, holder, key in pieces(choice):
            if track == CONTENT:
                known = len(self._before) + len(self._after)
                self._after += holder[key]
                text, seam = self._before + self._after, len(self._before)
                starts = (text.find(stop, max(seam - len(stop) + 1, 0)) for stop in self._stops)
                if spanning := [start for start in starts if 0 <= start < seam]:
                    holder[key] = text[known : min(spanning)]
                    choice["finish_reason"], self.stopped = "stop", True

    def _count_whole_job(self, usage: Json) -> None:
        prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if not (isinstance(prompt, int) and isinstance(completion, int) and prompt + completion):
            return
        prompt, completion = max(prompt - self._tokens, 0), completion + self._tokens
        usage.update(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and isinstance(details.get("cached_tokens"), int):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)


def text_offsets(choice: Json) -> list[int]:
    """Where in the answer each token of a completions chunk starts, if logprobs were asked for."""
    logprobs = choice.get("logprobs")
    offsets = logprobs.get("text_offset") if isinstance(logprobs, dict) else None
    return offsets if isinstance(offsets, list) and all(isinstance(at, int) for at in offsets) else []


def _drop_known_calls(delta: Json, repeats: dict[Track, Repeat]) -> None:
    """A call that the reader knows keeps its first id, so only its new text goes on."""
    known = {call for _, call in repeats}
    calls = []
    for call in _calls(delta):
        if call["index"] not in known:
            calls.append(call)
        elif function := {name: text for name, text in (call.get("function") or {}).items() if text}:
            calls.append({"index": call["index"], "function": function})
    if calls:
        delta["tool_calls"] = calls
    else:
        del delta["tool_calls"]


def diverged() -> Stop:
    return Stop(
        AttemptResult("interrupted", "The answer broke off, and came out differently when generated again")
    )
