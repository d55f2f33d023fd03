"""Everything that the fabric keeps in Redis or sends through it.

layout.py      every key and channel, and the fields of each hash
records.py     the records of jobs, workers, lanes and pools that those keys hold
accounting.py  the records of ended jobs, usage, spending and the audit log
messages.py    what is published, and what passes between Python and the scripts

Lua takes its key names, constants and packers from here: see ../linker.py. The stored format grows only
by addition, since release 0.1.0 may run on the same data during an upgrade.
"""

from fabric.bus.schema.messages import (
    Admission,
    Assignment,
    AttemptInfo,
    Command,
    Delivery,
    FlushMetadata,
    FlushParams,
    FlushReply,
    InlineJob,
    Leave,
    Position,
    ReadResult,
    Submission,
    Update,
)
from fabric.bus.schema.records import JobProgress, Spec

__all__ = [
    "Admission",
    "Assignment",
    "AttemptInfo",
    "Command",
    "Delivery",
    "FlushMetadata",
    "FlushParams",
    "FlushReply",
    "InlineJob",
    "JobProgress",
    "Leave",
    "Position",
    "ReadResult",
    "Spec",
    "Submission",
    "Update",
]
