"""What has been handed to a gateway and not yet collected. A file beside the output lists it."""

from pathlib import Path

import msgspec
from msgspec import Struct

from fabric.batch import disk
from fabric.batch.source import BatchInput, BatchLine
from fabric.errors import InvalidRequest


class BatchPart(Struct, kw_only=True):
    """One batch of the gateway's: the lines from `first` to `last` with this route and model."""

    input_digest: str
    responses_limit: int | None
    route: str
    model: str | None
    first: int
    last: int
    samples: list[str]
    """The digests of some of its requests, which tell an edited input from an unrelated one."""
    completion_window: str
    headers: dict[str, str]
    """Its job options."""
    file_id: str = ""
    batch_id: str = ""
    """Empty until the gateway has said that the batch exists."""

    def is_of(self, source: BatchInput) -> bool:
        return (self.input_digest, self.responses_limit) == (source.digest, source.responses_limit)

    def covers(self, line: BatchLine) -> bool:
        target = line.request.route, line.request.model
        return self.first <= line.number <= self.last and target == (self.route, self.model)


def pending_path(output: Path) -> Path:
    return disk.beside(output.resolve(), "pending")


def load(output: Path) -> list[BatchPart]:
    path = pending_path(output)
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[BatchPart])
    except FileNotFoundError:
        return []
    except msgspec.DecodeError:
        raise InvalidRequest(
            f"{path} was not written by this command. Move it, or choose another --output"
        ) from None


def save(output: Path, parts: list[BatchPart]) -> None:
    if not parts:
        pending_path(output).unlink(missing_ok=True)
        return
    with disk.replacing(pending_path(output), like=output) as file:
        file.write(msgspec.json.encode(parts) + b"\n")
