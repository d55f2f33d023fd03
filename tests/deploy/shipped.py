"""The files in deploy/, and the real tools that read them."""

import functools
import subprocess
import sys
import urllib.request
from pathlib import Path

import yaml

from fabric.local import programs
from tests.support.waiting import PATIENCE

DEPLOY = Path(__file__).parents[2] / "deploy"
_PACKAGES = {"kubectl": "kubernetes-client", "kube-apiserver": "kubernetes-server"}


def tool(program):
    """conda-forge's build, so that every machine checks with the same one."""
    return programs.fetch(programs.Package(program, _PACKAGES.get(program, program)))


def run(*argv, **options):
    return subprocess.run(list(map(str, argv)), capture_output=True, text=True, timeout=PATIENCE, **options)


def output(*argv, **options):
    """What a command prints, which must succeed with nothing to complain of."""
    ran = run(*argv, **options)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


def make_secrets(folder, *url):
    """Each user's URL."""
    output(sys.executable, DEPLOY / "make_secrets.py", *url, "--into", folder)
    return {
        env.stem: env.read_text().strip().removeprefix("FABRIC_REDIS_URL=") for env in folder.glob("*.env")
    }


def get(url):
    with urllib.request.urlopen(url, timeout=PATIENCE) as reply:
        return reply.read()


@functools.cache
def manifests():
    """What Kustomize renders, by kind and name."""
    rendered = output(tool("kubectl"), "kustomize", DEPLOY / "kubernetes")
    return {(thing["kind"], thing["metadata"]["name"]): thing for thing in yaml.safe_load_all(rendered)}
