"""Records a release for the upgrade tests, by installing it from git and running it:

    python -m tests.upgrade.record COMMIT

This needs the git history and a package index. The tests need neither. Never edit a recording or make it
again to get a test to pass: users have what it holds.
"""

import contextlib
import io
import json
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
from pathlib import Path

from tests.support import free_port
from tests.support.servers import RedisServer
from tests.upgrade import snapshot

HERE = Path(__file__).parent


def archive(commit, *paths):
    return subprocess.check_output(["git", "archive", commit, *paths], cwd=HERE.parents[1])


def install(commit, scratch):
    """Returns the release's source folder, and the Python of a venv that has it installed."""
    source, python = scratch / "source", scratch / "venv/bin/python"
    with tarfile.open(fileobj=io.BytesIO(archive(commit))) as tar:
        tar.extractall(source, filter="data")
    venv.create(scratch / "venv", with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "-qc", source / "constraints.txt", source], check=True)
    return source, python


def record(commit, scratch):
    source, python = install(commit, scratch)
    work = shutil.copytree(HERE / "inputs", scratch / "work")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("FABRIC_", "PYTHON"))}
    with contextlib.closing(RedisServer(scratch)) as server:
        scenario = [python, HERE / "scenario.py", server.url, str(free_port()), str(free_port())]
        subprocess.run(scenario, cwd=work, env=env, check=True)
        keys, (recorded, _) = snapshot.dump(server.client), server.client.time()

    version = tomllib.loads((source / "pyproject.toml").read_text())["project"]["version"]
    folder = HERE / "releases" / version
    folder.mkdir(parents=True)
    for name in "workers.toml", "batch.jsonl", "batch.out.jsonl":
        shutil.copy(work / name, folder)
    shutil.copy(source / "deploy/redis/users.acl.template", folder)
    (folder / "package.tar.xz").write_bytes(lzma.compress(archive(commit, "fabric")))
    expected = {"commit": commit, "recorded": recorded, **json.loads((work / "expected.json").read_text())}
    surface = {
        part: {name: " ".join(facts) for name, facts in names.items()}
        for part, names in json.loads((work / "surface.json").read_text()).items()
    }
    for name, content in ("redis", keys), ("expected", expected), ("surface", surface):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch))
