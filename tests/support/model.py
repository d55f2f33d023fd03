"""The real model that tests run on, and a pytest plugin that names it in the summary.

It is the one that `fabric demo` would choose. FABRIC_TEST_MODEL=distilbert/distilgpt2 forces the fallback.
"""

import functools
import os

import pytest

from fabric.local import models

QUESTION = "What is the capital of France?"

models_used = set()
"""The repositories of the models that this process has run."""


@functools.cache
def model():
    """Its hub repository. The first call may download it."""
    repository = os.environ.get("FABRIC_TEST_MODEL") or models.default()
    models_used.add(repository)
    return repository


def model_env():
    """Makes `fabric demo`, `fabric up` and the examples run `model()`. Usually they choose it themselves."""
    repository = model()
    return {"FABRIC_LOCAL_MODEL": repository} if os.environ.get("FABRIC_TEST_MODEL") else {}


def chat_tuned():
    """Whether the model follows instructions. The fallback only writes plausible text."""
    return model() != models.FALLBACK


def is_answer(text):
    """Whether this is a fair start of the greedy answer to QUESTION. The fallback only stays on topic."""
    return any(word in text for word in (["Paris"] if chat_tuned() else ["France", "French"]))


def skip_unless_chat_tuned():
    if not chat_tuned():
        pytest.skip(f"needs a chat-tuned model, not {model()}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    # Under xdist the summary is written by another process, which sees only the reports.
    report = yield
    report.models_used = sorted(models_used)
    return report


def pytest_terminal_summary(terminalreporter):
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    if used := {name for report in reports for name in getattr(report, "models_used", ())}:
        terminalreporter.write_line(f"Real engines ran on {' and '.join(sorted(used))}")
