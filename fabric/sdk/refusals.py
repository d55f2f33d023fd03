"""Turns a gateway's error back into the one that a caller on Redis gets."""

from msgspec import Struct

from fabric.bus.admission import JobTooLarge
from fabric.bus.errors import BusRefused, ScriptError
from fabric.bus.versions import UpgradeRequired
from fabric.core.budgets import Allowance, BudgetSpent, TokenLimitReached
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

_BY_CODE: dict[str, type[FabricError]] = {
    kind.code: kind
    for kind in (
        *(BudgetSpent, BusUnavailable, EngineError, InvalidRequest, JobCancelled, JobNotFound, JobTimeout),
        *(JobTooLarge, QueueFull, ScriptError, StreamInterrupted, TokenLimitReached, UnknownModel),
        UpgradeRequired,
    )
}
# For the errors that exist only over HTTP. A refused key is as a refused Redis login.
_BY_STATUS: dict[int, type[FabricError]] = {
    401: BusRefused,
    408: BusUnavailable,
    429: QueueFull,
    503: BusUnavailable,
}


class Refusal(Struct):
    """The `error` of a gateway's reply."""

    message: str
    code: str

    def error(self, status: int, *, job_id: str | None = None, retry_after: float = 0) -> FabricError:
        kind = _BY_CODE.get(self.code) or kind_of(status)
        if issubclass(kind, TokenLimitReached):  # a reply says only for how long nothing is left
            return kind(self.message, Allowance("", "", 0, 0, retry_after))
        error = kind(self.message, job_id=job_id)
        vars(error)["code"] = self.code
        return error


class RefusalReply(Struct):
    error: Refusal


def kind_of(status: int) -> type[FabricError]:
    return _BY_STATUS.get(status, InvalidRequest if status < 500 else FabricError)
