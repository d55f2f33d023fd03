"""Stitches a new attempt's chunks onto the answer that the reader already has."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from fabric.jobs import AttemptResult
from fabric.protocol.json import Json, as_objects
from fabric.worker.engine.faults import EndAttempt
from fabric.worker.resume.json_check import JsonScanner
from fabric.worker.resume.progress import REASONING_FIELDS, TEXT_FIELDS, text_offsets

Track = tuple[str, int]
"""One growing text of a choice: a field's name, and the index of its tool call or else -1."""

CONTENT: Track = ("content", -1)
REASONING: Track = ("reasoning", -1)


class PartialAnswer(Struct, kw_only=True):
    """What the reader has of an answer's first choice, whichever API it came by."""

    reasoning: str = ""
    text: str = ""
    tokens: int = 0
    token_ids: list[int] | None = None
    identity: Json = {}
    """The fields that all its chunks share, such as `id`."""
    reasoning_fields: tuple[str, ...] = ()
    text_offset: int | None = None
    """Where the logprobs' `text_offset` has got to, in a completion."""


def pieces(choice: Json) -> Iterator[tuple[Track, Json, str]]:
    """Each piece of text in a choice: its track, and the object and key that hold it."""
    delta = choice.get("delta") or {}
    reasoning = next((name for name in REASONING_FIELDS if delta.get(name)), None)  # some engines send both
    for name in TEXT_FIELDS:
        if isinstance(delta.get(name), str) and (name == reasoning or name not in REASONING_FIELDS):
            yield REASONING if name == reasoning else (name, -1), delta, name
    if isinstance(choice.get("text"), str):
        yield CONTENT, choice, "text"
    for call in _calls(delta):
        function = call.get("function")
        for name in ("name", "arguments"):
            if isinstance(function, dict) and isinstance(function.get(name), str):
                yield (name, call["index"]), function, name


def _calls(delta: Json) -> list[Json]:
    return [call for call in as_objects(delta.get("tool_calls")) if isinstance(call.get("index"), int)]


class Repeat:
    """Text that the engine is about to say again. Its last `optional` characters may not come."""

    def __init__(self, text: str, optional: int = 0) -> None:
        self._text, self._at, self._required = text, 0, len(text) - optional

    @property
    def due(self) -> bool:
        return self._at < self._required

    def strip(self, piece: str) -> str:
        """What is new in the next piece. Raises EndAttempt if it departs from the text."""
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


class Stitcher:
    """Gives every chunk the first attempt's id and field names, and takes out what the reader has had.

    That is the role, and `repeats`, by choice: for a replay everything, and for a continuation at most
    an echoed prefix or its trailing whitespace. `ended` are the choices whose finish reason was delivered.
    """

    def __init__(
        self, partial: PartialAnswer, repeats: dict[int, dict[Track, Repeat]], ended: set[int]
    ) -> None:
        self._partial, self._repeats, self._ended = partial, repeats, frozenset(ended)
        self._finishing = False
        self.saw_output = False
        """Whether the engine has produced any text, new or not."""
        self.stopped = False
        """Whether the answer has ended here although the engine goes on."""

    def stitch(self, chunk: Json) -> Json | None:
        """The chunk as the reader should get it, if at all. Raises EndAttempt if the answers differ."""
        if choices := chunk.get("choices"):
            chunk["choices"] = [choice for choice in choices if self._stitch_choice(choice)]
            if not chunk["choices"] and not (self._finishing and chunk.get("usage")):
                return None
            for choice in chunk["choices"]:
                self._name_reasoning(choice.get("delta") or {})
        return chunk | self._partial.identity

    def _stitch_choice(self, choice: Json) -> bool:
        index, delta = choice.get("index") or 0, choice.get("delta") or {}
        if all(map(delta.get, REASONING_FIELDS)):
            del delta[REASONING_FIELDS[1]]
        if index not in self._repeats:  # the reader has seen nothing of this one
            return True
        repeats = self._repeats[index]
        delta.pop("role", None)
        new = repeated = False
        for track, holder, key in pieces(choice):
            if piece := holder[key]:
                self.saw_output = True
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

    def _name_reasoning(self, delta: Json) -> None:
        if (names := self._partial.reasoning_fields) and any(map(delta.get, REASONING_FIELDS)):
            piece = [delta.pop(name, None) for name in REASONING_FIELDS]
            delta |= dict.fromkeys(names, piece[0] or piece[1])


class ReplayTracks:
    """Collects the delivered texts of every choice, which a replay must repeat."""

    def __init__(self) -> None:
        self._texts: dict[int, defaultdict[Track, list[str]]] = {}

    def add(self, chunk: Json) -> None:
        for choice in as_objects(chunk.get("choices")):
            tracks = self._texts.setdefault(choice.get("index") or 0, defaultdict(list))
            for track, holder, key in pieces(choice):
                if holder[key]:
                    tracks[track].append(holder[key])

    def repeats(self) -> dict[int, dict[Track, Repeat]]:
        return {
            index: {track: Repeat("".join(text)) for track, text in tracks.items()}
            for index, tracks in self._texts.items()
        }


class ContinuationStitcher(Stitcher):
    """For an engine that takes the partial answer as part of its prompt.

    `undelivered` is the rest of the prompt's last token, which the first engine had held back. With
    `must_reason`, text before any reasoning shows that the engine lost its place in the think block.
    """

    def __init__(
        self,
        partial: PartialAnswer,
        repeats: dict[Track, Repeat],
        *,
        stops: list[str],
        undelivered: str = "",
        must_reason: bool = False,
        json: JsonScanner | None = None,
    ) -> None:
        super().__init__(partial, {0: repeats}, set())
        self._track = REASONING if partial.reasoning.strip() and not partial.text.strip() else CONTENT
        self._may_reason = not partial.text.strip()
        self._must_reason, self._json = must_reason, json
        self._offset_shift: int | None = None
        # An engine looks for stop strings only in its own output, so it misses one that starts in its prompt.
        delivered = partial.reasoning if self._track == REASONING else partial.text
        self._stops = stops
        self._tail = delivered[-max(map(len, stops)) :] if stops else ""
        self._prompt_end = len(self._tail) + len(undelivered)
        self._unreleased: str | None = undelivered if stops or undelivered else None

    def stitch(self, chunk: Json) -> Json | None:
        if isinstance(usage := chunk.get("usage"), dict):
            self._count_whole_job(usage)
        return super().stitch(chunk)

    def _stitch_choice(self, choice: Json) -> bool:
        if self.stopped or not super()._stitch_choice(choice):
            return False
        texts = {track: (holder, key) for track, holder, key in pieces(choice) if holder[key]}
        self._check_phase(texts)
        if self._unreleased is not None and not self._release(choice, texts):
            return False
        if self._json:
            self._stop_after_json(choice, self._json)
        if self._partial.text_offset is not None and (offsets := text_offsets(choice)):
            if self._offset_shift is None:
                self._offset_shift = self._partial.text_offset - offsets[0]
            offsets[:] = [offset + self._offset_shift for offset in offsets]
        return True

    def _check_phase(self, texts: dict[Track, tuple[Json, str]]) -> None:
        """Until the engine has gone on in the right field, the other one shows that it ignored the prefix."""
        if REASONING in texts:
            if not self._may_reason:
                raise ignored("took the text so far for reasoning")
            self._must_reason = False
        elif texts:
            if self._must_reason:
                raise ignored("took the reasoning so far for text")
            self._may_reason = True

    def _release(self, choice: Json, texts: dict[Track, tuple[Json, str]]) -> bool:
        """Holds text back while a stop string that began in the prompt may yet end in it."""
        holder, key = texts.get(self._track) or self._place_for_text(choice)
        text = f"{self._tail}{self._unreleased}{holder.get(key) or ''}"
        starts = [(start, stop) for stop in self._stops for start in range(self._prompt_end)]
        found = [
            start
            for start, stop in starts
            if text.startswith(stop, start) and start + len(stop) > len(self._tail)
        ]
        moves_on = choice.get("finish_reason") or texts.keys() - {self._track}
        if found:
            text = text[: min(found)]
            self._stop(choice)
        elif not moves_on and any(stop.startswith(text[start:]) for start, stop in starts):
            self._unreleased = text[len(self._tail) :]
            return False
        holder[key], self._unreleased = text[len(self._tail) :], None
        return True

    def _place_for_text(self, choice: Json) -> tuple[Json, str]:
        if "delta" not in choice:
            return choice, "text"
        choice["delta"] = choice["delta"] or {}
        return choice["delta"], REASONING_FIELDS[0] if self._track == REASONING else "content"

    def _stop_after_json(self, choice: Json, json: JsonScanner) -> None:
        """With no grammar to stop it, a model may add remarks after its JSON."""
        for track, holder, key in pieces(choice):
            if track == CONTENT and (piece := json.add(holder[key])) != holder[key]:
                holder[key] = piece
                self._stop(choice)

    def _stop(self, choice: Json) -> None:
        choice["finish_reason"], self.stopped = "stop", True

    def _count_whole_job(self, usage: Json) -> None:
        prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if not (isinstance(prompt, int) and isinstance(completion, int) and prompt + completion):
            return
        partial = self._partial
        prompt, completion = max(prompt - partial.tokens, 0), completion + partial.tokens
        usage.update(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and isinstance(details.get("cached_tokens"), int):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)
        for counts in (usage, usage.get("completion_tokens_details")):
            if (
                partial.reasoning
                and isinstance(counts, dict)
                and isinstance(counts.get("reasoning_tokens"), int)
            ):
                share = len(partial.reasoning) / (len(partial.reasoning) + len(partial.text))
                counts["reasoning_tokens"] += round(share * partial.tokens)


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


def diverged() -> EndAttempt:
    reason = "The answer broke off, and came out differently when generated again"
    return EndAttempt(AttemptResult("interrupted", reason))


def ignored(how: str) -> EndAttempt:
    return EndAttempt(AttemptResult("interrupted", f"The answer broke off, and the next engine {how}"))
