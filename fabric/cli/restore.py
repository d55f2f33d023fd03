"""`fabric restore`"""

from pathlib import Path
from typing import Annotated

import typer

from fabric.cli._ask import on_redis, operator_name
from fabric.cli._options import RedisUrl
from fabric.cli._print import note
from fabric.core import backup
from fabric.core.operator import Operator
from fabric.core.session import Session
from fabric.files import read_text


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="From `fabric backup`.")],
    redis: RedisUrl = None,
) -> None:
    """Add what Redis lacks of a backup. A key that was revoked since then comes back too."""
    records = backup.read(read_text(file).split("\n"), str(file))

    async def restore(session: Session) -> None:
        operator = Operator(session, operator_name())
        keys, days = await backup.restore(session, operator, records)
        await operator.note("restore", "backup", ascii(file.name)[1:-1], keys=keys)
        note(f"Restored {len(keys):,} key(s), and the usage of {days:,} day(s).")
        if keys:
            typer.echo("\n".join(keys))

    on_redis(redis, restore)
