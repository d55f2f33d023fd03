"""What a caller is told when Redis does not accept its job. lua/lib/quotas.lua decides that."""

from fabric.bus.errors import ScriptError
from fabric.bus.schema import Admission, Spec
from fabric.errors import BusUnavailable, InvalidRequest, QueueFull


class JobTooLarge(InvalidRequest):
    """The job alone is over a limit on bytes, so waiting would not help."""

    code = "request_too_large"


_MEMORY = "Redis's memory (maxmemory, or `fabric configure --max-bytes`)"
_LANES = "distinct models, priorities and requirements"
_FREE_BYTES = "Try again when some have ended or expired, or keep results for less long."


def check_admission(spec: Spec, admission: Admission) -> None:
    """Raises the error that names the limit, unless the job was accepted."""
    match admission:
        case "accepted" | "joined":
            return
        case "clash":
            raise InvalidRequest("That idempotency key stands for a different request. Use a new key.")
        case "error":
            raise ScriptError("Redis could not store this job. The log has the script's error.")
        case "needs_body":
            raise BusUnavailable("Redis lost this job's body each time that it was sent. Try again.")
        case "too_large_for_quota":
            raise JobTooLarge(f"This job alone is over {spec.quota_bytes:,} bytes, its key's --max-bytes.")
        case "too_large_for_shard":
            raise JobTooLarge("This job is larger than all jobs may be (`fabric configure --max-bytes`).")
        case "too_large_for_tenant":
            raise JobTooLarge(
                f"This job alone is over {spec.tenant_bytes:,} bytes, its tenant's --max-bytes."
            )
        case "tenant_max_jobs":
            full = f"This tenant has its {spec.tenant_jobs} jobs at once (--max-jobs). Wait for one to end."
        case "tenant_max_bytes":
            full = f"This tenant's jobs hold its {spec.tenant_bytes:,} bytes (--max-bytes). {_FREE_BYTES}"
        case "over_quota":
            full = (
                f"The limit of {spec.quota_limit} jobs at once is reached (--max-jobs). Wait for one to end."
            )
        case "quota_bytes":
            full = (
                f"This key's jobs hold its limit of {spec.quota_bytes:,} bytes (--max-bytes). {_FREE_BYTES}"
            )
        case "lane_full":
            full = (
                f"The queue for {spec.model} is full (--max-queued). Try again later, or start more workers."
            )
        case "too_many_lanes":
            full = f"Too many tenants and {_LANES} are queued (--max-lanes). Try again later."
        case "tenant_lanes":
            full = f"This tenant has queued its share of {_LANES} (--max-lanes). Try again later."
        case "shard_jobs":
            full = "Too many jobs are unfinished (`fabric configure --max-jobs`). Try again later."
        case "tenant_jobs":
            full = "This tenant has its share of unfinished jobs (`fabric configure --max-jobs`). Try later."
        case "shard_bytes":
            full = f"Jobs hold all of {_MEMORY}. Try again later."
        case "tenant_bytes":
            full = f"This tenant's jobs hold its share of {_MEMORY}. {_FREE_BYTES}"
    raise QueueFull(full)
