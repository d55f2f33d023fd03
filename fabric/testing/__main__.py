"""Runs a simulated engine until it is killed. It prints its URL once it listens."""

import argparse
import asyncio
import contextlib
import sys
from typing import get_args, get_origin

import msgspec

from fabric import service
from fabric.errors import InvalidRequest
from fabric.testing._http import HOST
from fabric.testing._server import SimulatedServer
from fabric.testing._types import Settings, checked


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fabric.testing", description=__doc__)
    for field in msgspec.structs.fields(Settings):
        kind, *notes = get_args(field.type)
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            nargs="*" if get_origin(kind) is tuple else None,
            default=field.default,
            help=f"{notes[-1].description} (default: %(default)r)",
        )
    parser.add_argument("--tethered", action="store_true", help="exit when standard input closes")
    return parser


async def _serve(settings: Settings, tethered: bool) -> None:
    server = SimulatedServer(settings)
    await server.listen()
    if tethered:
        asyncio.get_running_loop().add_reader(sys.stdin, server.die)
    print(f"http://{HOST}:{server.settings.port}", flush=True)
    await server.dead.wait()


def main() -> None:
    flags = vars(_parser().parse_args())
    tethered = flags.pop("tethered")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            service.run(_serve(checked(flags, Settings), tethered))
    except InvalidRequest as error:
        sys.exit(str(error))
    sys.exit(1)  # it only ever ends by dying


if __name__ == "__main__":
    main()
