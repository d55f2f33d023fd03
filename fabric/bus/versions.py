"""Which releases may share a shard.

Every process runs its own copy of the scheduler's scripts, so an old one would treat other people's
jobs by old rules. Each shard therefore records a `min_version`, which every script checks first.
"""

import functools

from fabric.errors import FabricError

SCRIPT_VERSION = 2
"""Raise it in a release whose scripts store something new or follow new rules.

Release 0.1.0 counts as version 1. It has no check, so no `min_version` keeps it out.
"""

OLDEST_COMPATIBLE = 1
"""The oldest scripts that can run beside these. These raise a shard's `min_version` to it on first use."""

COMPACT_VERSION = 2
"""The first that reads compact output. Jobs get it only on a shard whose `min_version` is at least this."""


class UpgradeRequired(FabricError):
    """This process is older than the shard's `min_version`. The call changed nothing."""

    code = "upgrade_required"

    @classmethod
    def of_shard(cls, shard: int, min_version: int) -> "UpgradeRequired":
        return cls(
            f"Shard {shard} needs script version {min_version} or later, and this process has version "
            f"{SCRIPT_VERSION} (inference-fabric {package_version()}). Upgrade inference-fabric here."
        )


@functools.cache
def package_version() -> str:
    from importlib import metadata  # slow to import, and few processes need it

    try:
        return metadata.version("inference-fabric")
    except metadata.PackageNotFoundError:  # run from a copy of the source
        return "unknown"
