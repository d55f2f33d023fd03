"""Reads a job's output as chunks, and at its end as a result."""

from fabric.core.feed import Feed, Piece
from fabric.protocol import sse
from fabric.protocol.chat import ChatAccumulator, ChatDelta
from fabric.sdk.results import Chunk, Result, Usage


class Transcript:
    """The output that one reader has received so far, whatever the job's route, streamed or not."""

    def __init__(self) -> None:
        self.answer = ChatAccumulator()
        self._content: list[bytes] = []

    def add(self, feed: Feed, piece: Piece) -> list[Chunk]:
        assert feed.head
        self._content.append(piece.data)
        if not sse.is_stream(feed.head.content_type):
            # A piece of a raw stream ends anywhere, so only a whole body is ever parsed.
            step = None if feed.streamed else self.answer.add(piece.data)
            content_type = "" if feed.streamed else feed.head.content_type
            return [Chunk(step or ChatDelta(), piece.data, content_type, piece, len(piece.data))]
        return [
            Chunk(self.answer.add(data) or ChatDelta(), data, "application/json", piece, end)
            for end, event in sse.split(piece.data)
            if (data := sse.payload(event)) and data != sse.DONE
        ]

    def result(self, feed: Feed) -> Result:
        """The whole answer. Call it only after the feed has ended without an error."""
        assert feed.head and feed.outcome
        answer, outcome, reported = self.answer, feed.outcome, self.answer.usage
        return Result(
            job_id=feed.job_id,
            model=outcome.model,
            provider=outcome.provider,
            worker=outcome.worker,
            attempts=outcome.attempts,
            usage=Usage(
                input_tokens=(reported and reported.prompt_tokens) or outcome.input_tokens,
                output_tokens=(reported and reported.completion_tokens) or outcome.output_tokens,
                cached_tokens=(reported and reported.cached_tokens) or 0,
            ),
            content_type=feed.head.content_type,
            content=b"".join(self._content),
            text=answer.text,
            reasoning=answer.reasoning,
            tool_calls=answer.tool_calls,
            finish_reason=answer.finish_reason,
        )
