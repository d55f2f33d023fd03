"""One file for each kind of engine, with all its quirks. To add one, write its file and list it here."""

from fabric.protocol.json import Json
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.providers.base import ModelInfo, Provider
from fabric.worker.engine.providers.fastdeploy import FastDeploy
from fabric.worker.engine.providers.llama_cpp import LlamaCpp, LlamaCppRouter
from fabric.worker.engine.providers.llama_swap import LlamaSwap
from fabric.worker.engine.providers.ollama import Ollama
from fabric.worker.engine.providers.service import HttpService
from fabric.worker.engine.providers.sglang import SGLang
from fabric.worker.engine.providers.tgi import Tgi
from fabric.worker.engine.providers.vllm import Vllm

__all__ = ["ABORT_REASONS", "GENERIC", "SERVICE", "ModelInfo", "Provider", "identify"]

# Those known by `owned_by` come first, because SGLang also serves Ollama's routes.
_KNOWN = (Vllm(), SGLang(), LlamaCppRouter(), LlamaCpp(), LlamaSwap(), FastDeploy(), Ollama(), Tgi())

GENERIC = Provider()
SERVICE = HttpService()

ABORT_REASONS = frozenset(reason for provider in _KNOWN for reason in provider.abort_reasons)
"""Finish reasons that mean the engine gave up. Any of them may come through a proxy that hides its kind."""


async def identify(pages: Pages, listed: list[Json]) -> Provider:
    """The kind of an engine, given the entries of its /v1/models."""
    for provider in _KNOWN:
        if await provider.recognises(pages, listed):
            return provider
    return GENERIC
