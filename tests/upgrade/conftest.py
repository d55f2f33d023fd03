"""Every test here runs once for each release that record.py has put in releases/."""

import json
import re
import shutil
import string
import time
from pathlib import Path

import pytest

from tests.upgrade import snapshot

HERE = Path(__file__).parent


class Release:
    """One recording, with its times moved to the present."""

    def __init__(self, folder):
        self.folder = folder
        self._shift = json.loads((folder / "expected.json").read_text())["recorded"], int(time.time())
        self.keys, self.expected = self._read("redis.json"), self._read("expected.json")
        self.ids = {name: status["id"] for name, status in self.expected["jobs"].items()}
        self.surface = {
            part: {name: facts.split() for name, facts in names.items()}
            for part, names in self._read("surface.json").items()
        }

    def _read(self, name):
        return json.loads(snapshot.shift((self.folder / name).read_text(), *self._shift))


class Site:
    """A rig whose processes log in as the users of the release's ACL file, each in its own role."""

    def __init__(self, rig, release):
        self._rig, self._release = rig, release
        for line in (release.folder / "users.acl.template").read_text().splitlines():
            _, user, *rules = re.sub(r"#\$\w+", ">secret", line).split()
            if user != "default":  # which the rig itself uses
                rig.redis.client.execute_command("ACL", "SETUSER", user, *rules)
        shutil.copy(HERE / "inputs/pipelines.py", rig.folder)

    def url(self, user):
        return self._rig.url.replace("//", f"//{user}:secret@")

    def env(self, user):
        return {"FABRIC_REDIS_URL": self.url(user)}

    def cli(self, *words, user="client"):
        done = self._rig.cli(*words, env=self.env(user))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def gateway(self, *flags):
        return self._rig.gateway(*flags, env=self.env("gateway"))

    def workers(self, *flags):
        """Starts today's workers from the release's config file. Returns their engines, `c` and `d`."""
        c, d = self._rig.engine(name="c"), self._rig.engine(name="d")
        config = string.Template((self._release.folder / "workers.toml").read_text())
        (self._rig.folder / "workers.toml").write_text(config.substitute(engine_a=c.url, engine_b=d.url))
        known = {worker.id for worker in self._rig.fleet().workers}

        def joined():
            return sum(w.id not in known and w.state == "ready" for w in self._rig.fleet().workers) == 2

        self._rig.spawn("worker", "--config", "workers.toml", *flags, env=self.env("worker")).until(joined)
        return c, d


@pytest.fixture(params=sorted((HERE / "releases").iterdir()), ids=lambda folder: folder.name)
def release(request):
    return Release(request.param)


@pytest.fixture
def site(rig, release):
    """An empty Redis under the release's ACL. Any refusal fails the test, even one that a process hid."""
    yield Site(rig, release)
    assert not rig.redis.client.acl_log()


@pytest.fixture
def stored(site, rig, release):
    """The same, holding what the release left when all its processes were killed."""
    snapshot.load(rig.redis.client, release.keys)
    return site
