"""Token counts, which each API reports under its own names."""

import re

from msgspec import Struct

from fabric.protocol.json import as_object

BYTES_PER_TOKEN = 4
"""About right for English, and used only for estimates."""
_ENCODED_MEDIA = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/\\=]{256,}+')


class PromptTokensDetails(Struct, gc=False):
    cached_tokens: int | None = None


class ChatUsage(Struct, gc=False):
    """The `usage` of Chat Completions and Completions."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptTokensDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


def usage_in_timings(timings: object) -> ChatUsage:
    """From the `timings` that llama.cpp puts on a stream's last chunk, unasked."""
    cached = PromptTokensDetails(_sum(timings, "cache_n"))
    return ChatUsage(_sum(timings, "cache_n", "prompt_n"), _sum(timings, "predicted_n"), cached)


def estimate_input_tokens(body: bytes) -> int:
    """A guess from a request's size, for an answer that ends before its engine has counted."""
    size = len(body)
    if b"base64" in body or b'"input_audio"' in body:
        size -= sum(media.end() - media.start() for media in _ENCODED_MEDIA.finditer(body))
    return size // BYTES_PER_TOKEN


def token_counts(usage: object) -> tuple[int, int]:
    """Input and output tokens, from the `usage` of any API."""
    # Anthropic's `input_tokens` leaves out what was read from the prefix cache or written to it.
    inputs = _sum(usage, "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    outputs = _sum(usage, "output_tokens")
    return _sum(usage, "prompt_tokens") or inputs, _sum(usage, "completion_tokens") or outputs


def cached_tokens(usage: object) -> int:
    """The input tokens that came from the prefix cache, from the `usage` of any API."""
    fields = as_object(usage)
    details = fields.get("prompt_tokens_details") or fields.get("input_tokens_details")
    return _sum(details, "cached_tokens") or _sum(usage, "cache_read_input_tokens")


def reasoning_tokens(usage: object) -> int:
    """The output tokens that were reasoning. SGLang puts the count at the top level."""
    fields = as_object(usage)
    details = fields.get("completion_tokens_details") or fields.get("output_tokens_details")
    return _sum(details, "reasoning_tokens") or _sum(usage, "reasoning_tokens")


def _sum(counts: object, *names: str) -> int:
    return sum(count for name in names if isinstance(count := as_object(counts).get(name), int))
