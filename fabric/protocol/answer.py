"""Re-exports of `chat`, `json` and `usage`. Import from those modules instead."""

from fabric.protocol.chat import ChatAccumulator as Answer
from fabric.protocol.chat import ChatChoice as Choice
from fabric.protocol.chat import ChatChunk as Chunk
from fabric.protocol.chat import ChatDelta as Step
from fabric.protocol.chat import content_text as words
from fabric.protocol.chat import parse_chunk as parse
from fabric.protocol.json import dumps, loads, loads_object
from fabric.protocol.usage import ChatUsage as Usage
from fabric.protocol.usage import token_counts

__all__ = [
    "Answer",
    "Choice",
    "Chunk",
    "Step",
    "Usage",
    "dumps",
    "loads",
    "loads_object",
    "parse",
    "token_counts",
    "words",
]
