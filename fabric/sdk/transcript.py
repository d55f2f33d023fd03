"""Reads a job's output as chunks, and at its end as a result."""

from fabric.core.feed import Feed, Piece
from fabric.protocol import sse
from fabric.protocol.answer import Answer, Step
from fabric.sdk.results import Chunk, Result, Usage


class Transcript:
    """What one reader has had of a job, whatever its route and whether or not it is streamed."""

    def __init__(self) -> None:
        self.answer = Answer()
        self._content: list[bytes] = []

    def add(self, feed: Feed, piece: Piece) -> list[Chunk]:
        assert feed.head
        self._content.append(piece.data)
        if not sse.is_stream(feed.head.content_type):
            # A piece of a raw stream ends anywhere, so only a whole body is ever parsed.
            step = None if feed.streamed else self.answer.add(piece.data)
            content_type = "" if feed.streamed else feed.head.content_type
            return [Chunk(step or Step(), piece.data, content_type, piece, len(piece.data))]
        return [
            Chunk(self.answer.add(data) or Step(), data, "application/json", piece, end)
            for end, event in sse.split(piece.data)
            if (data := sse.payload(event)) and data != sse.DONE
        ]

    def result(self, feed: Feed) -> Result:
        """Only once the feed has ended well."""
        assert feed.head and feed.outcome
        answer, outcome, told = self.answer, feed.outcome, self.answer.usage
        return Result(
            job_id=feed.job_id,
            model=outcome.model,
            provider=outcome.provider,
            worker=outcome.worker,
            attempts=outcome.attempts,
            usage=Usage(
                input_tokens=(told and told.prompt_tokens) or outcome.input_tokens,
                output_tokens=(told and told.completion_tokens) or outcome.output_tokens,
                cached_tokens=(told and told.cached_tokens) or 0,
            ),
            content_type=feed.head.content_type,
            content=b"".join(self._content),
            text=answer.text,
            reasoning=answer.reasoning,
            tool_calls=answer.tool_calls,
            finish_reason=answer.finish_reason,
        )
