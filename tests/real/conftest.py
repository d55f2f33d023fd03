"""Engines with reasoning and tool parsers. They are shared, so a test that kills one starts its own."""

import contextlib

import pytest

from tests.support.engines import ReasoningLlamaServer, Sglang, Vllm


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    with contextlib.closing(Vllm(tmp_path_factory.mktemp("vllm"))) as server:
        yield server


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    with contextlib.closing(Sglang(tmp_path_factory.mktemp("sglang"))) as server:
        yield server


@pytest.fixture(scope="session")
def reasoning_llama_server(tmp_path_factory):
    with contextlib.closing(ReasoningLlamaServer(tmp_path_factory.mktemp("llama-server"))) as server:
        yield server
