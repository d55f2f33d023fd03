"""Fabric as a user installs it, with no Node in sight."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.console.browser import Tab
from tests.support import free_port
from tests.support.model import QUESTION, is_answer, model_env

ROOT = Path(__file__).parents[2]


@pytest.mark.real
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_fabric_up_serves_the_console_and_its_playground_answers(rig, browser, source):
    venv, only_git = rig.folder / "venv", rig.folder / "bin"
    only_git.mkdir()
    (only_git / "git").symlink_to(shutil.which("git"))

    def pip(*arguments):
        command = [venv / "bin/python", "-m", "pip", *arguments, "--quiet", "-c", ROOT / "constraints.txt"]
        subprocess.run(command, check=True, env=os.environ | {"PATH": str(only_git)})

    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", rig.folder, ROOT)
        pip("install", "--no-compile", f"{next(rig.folder.glob('*.whl'))}[local]")
    else:
        pip("install", "--no-compile", f"inference-fabric[local] @ git+file://localhost{quote(str(ROOT))}")

    redis = f"redis://127.0.0.1:{free_port()}"
    up = rig.process(venv / "bin/fabric", "up", "--redis", redis, "--port", free_port(), env=model_env())
    origin = up.until(lambda: re.search(r"(http://\S+)/console\n", up.log), timeout=600)[1]  # it may download
    tab = rig.own(Tab(browser, origin))
    tab.open("/playground")
    tab.field("Max tokens").fill("16")
    tab.field("Temperature").fill("0")
    answer = tab.say(QUESTION)
    expect(answer).to_have_attribute("aria-busy", "false")
    assert is_answer(answer.locator(".content").inner_text())
    assert tab.problems == []
