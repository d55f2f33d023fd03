"""The examples as a user starts them, with their real models."""

import array
import os
import re
import subprocess
import wave
from pathlib import Path

import pytest

from tests.support.model import chat_tuned, model_env

RUN = Path(__file__).parents[2] / "examples" / "run"

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(
        not os.environ.get("FABRIC_TEST_EXAMPLES"), reason="installs packages: set FABRIC_TEST_EXAMPLES=1"
    ),
]


def run(folder, *args):
    env = os.environ | model_env()
    ended = subprocess.run([RUN, *args], cwd=folder, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended


def test_rag_answers_with_a_fact_that_only_its_documents_have(tmp_path):
    ended = run(tmp_path, "rag")
    assert "Found: The shuttle bus leaves" in ended.stderr
    assert ended.stdout.strip()
    if chat_tuned():  # the fallback model writes on, but does not answer from the passage
        assert "9:40" in ended.stdout


def test_voice_writes_a_wav_as_long_as_the_answer_takes_to_say(tmp_path):
    ended = run(tmp_path, "voice")
    with wave.open(str(tmp_path / "answer.wav")) as wav:
        seconds = wav.getnframes() / wav.getframerate()
        samples = array.array("h", wav.readframes(wav.getnframes()))
    assert 1.5 < len(ended.stdout.split()) / seconds < 4  # words a second
    assert max(samples) > 5000
    assert int(re.search(r"first of (\d+) sentences", ended.stderr)[1]) > 1
