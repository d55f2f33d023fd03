"""Token counts, which each API reports under its own names."""

from msgspec import Struct

from fabric.protocol.json import as_object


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
