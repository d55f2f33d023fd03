"""The forms in which a partial answer can be handed back to an engine."""

from typing import NamedTuple

from msgspec import Struct

from fabric.protocol.json import Json
from fabric.protocol.request import reasoning_fields


class PrefixStyle(Struct, frozen=True):
    """How an engine continues partial text."""

    flags: bool = True
    """Whether it accepts `continue_final_message` and `add_generation_prompt`."""
    echoes: bool = False
    """Whether its reply starts with the partial text."""


class ReasoningTags(NamedTuple):
    """What a model writes before and after its reasoning, with the line breaks that it was trained on."""

    opening: str
    closing: str

    def around(self, reasoning: str, text: str, *, opened: bool = False) -> str:
        """The model's output so far. If the template has `opened` the block, the model did not."""
        opening = "" if opened else self.opening
        if self.opening.endswith("\n"):  # parsers differ in whether they pass these line breaks on
            reasoning = reasoning.lstrip("\n")
        if not text.strip():
            return opening + reasoning
        if self.closing.endswith("\n"):
            reasoning, text = reasoning.rstrip("\n"), text.lstrip("\n")
        return opening + reasoning + self.closing + text

    def open_at_end_of(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())


KNOWN_TAGS = (
    ReasoningTags("<think>\n", "\n</think>\n\n"),  # Qwen, DeepSeek, GLM, MiniMax and most others
    # gpt-oss
    ReasoningTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ReasoningTags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<|channel>thought\n", "<channel|>"),  # Gemma
    ReasoningTags("<seed:think>", "</seed:think>"),
)
"""A probe tries each against the engine's own reasoning parser."""


def continuing(messages: list[Json], style: PrefixStyle, field: str | bool = True) -> Json:
    """The request fields that ask to continue the last message. llama.cpp can be told which `field`."""
    flags = {"continue_final_message": field, "add_generation_prompt": False} if style.flags else {}
    return {"messages": messages, **flags}


def assistant(text: str, reasoning: str = "") -> Json:
    """A partial answer as a message. Its last key holds the text that is to be continued."""
    reasons = reasoning_fields(reasoning) if reasoning else {}
    return (
        {"role": "assistant", **reasons, "content": text}
        if text
        else {"role": "assistant", "content": "", **reasons}
    )
