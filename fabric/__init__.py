"""Make your LLM servers act as one, on Redis Streams.

The functions here share one client, which finds a gateway at FABRIC_URL or Redis at FABRIC_REDIS_URL:

    import fabric

    print(fabric.generate("Why is the sky blue?").text)
"""

from fabric.errors import (
    BusUnavailable,
    EngineError,
    FabricError,
    InvalidRequest,
    JobCancelled,
    JobNotFound,
    JobTimeout,
    QueueFull,
    StreamInterrupted,
    UnknownModel,
)
from fabric.fleet import WorkerStatus
from fabric.jobs import JobStatus
from fabric.pipeline import Pipeline, StepFailed
from fabric.sdk.asynchronous import AsyncClient, AsyncJob
from fabric.sdk.blocking import ByteStream, Client, Job, Stream
from fabric.sdk.default import (
    available,
    embed,
    generate,
    job,
    map,
    request,
    request_stream,
    stream,
    submit,
    workers,
)
from fabric.sdk.results import Chunk, Embeddings, Result, Usage
from fabric.sdk.streams import AsyncByteStream, AsyncStream

__all__ = [
    "AsyncByteStream",
    "AsyncClient",
    "AsyncJob",
    "AsyncStream",
    "BusUnavailable",
    "ByteStream",
    "Chunk",
    "Client",
    "Embeddings",
    "EngineError",
    "FabricError",
    "InvalidRequest",
    "Job",
    "JobCancelled",
    "JobNotFound",
    "JobStatus",
    "JobTimeout",
    "Pipeline",
    "QueueFull",
    "Result",
    "StepFailed",
    "Stream",
    "StreamInterrupted",
    "UnknownModel",
    "Usage",
    "WorkerStatus",
    "available",
    "embed",
    "generate",
    "job",
    "map",
    "request",
    "request_stream",
    "stream",
    "submit",
    "workers",
]
