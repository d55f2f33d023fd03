"""The error that a run ends with when one of its steps fails."""

from fabric.errors import FabricError


class StepFailed(FabricError):
    """The step named `step` failed, and the others were cancelled. `__cause__` is what it raised."""

    code = "step_failed"

    def __init__(self, message: str, *, job_id: str | None = None, step: str = "") -> None:
        super().__init__(message, job_id=job_id)
        self.step = step
