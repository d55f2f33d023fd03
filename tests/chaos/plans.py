"""What each job asks for, and how its caller behaves."""

import random
from dataclasses import dataclass

from fabric.protocol.routes import CHAT, MESSAGES, RESPONSES

TIMEOUT = 90
"""No fault lasts nearly this long, so a job that reaches it has hung."""
MODEL = {"reasoning": 5, "preamble": 2, "tool_calls": 2, "length": 14}
"""The engines' settings that shape an answer."""

_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_NEVER_REACHED = 1000  # tokens: a limit for subword answers, which end by themselves


@dataclass(frozen=True)
class Plan:
    number: int
    route: str
    gateway: int | None
    """Which gateway it goes to first. None is the SDK."""
    detached: bool
    streamed: bool
    sampled: bool
    thinks: bool
    shape: str
    """What follows the reasoning: `text`, `tools` or `json`."""
    stop: bool
    """Whether it has a stop string. That never matches, but makes vLLM's text lag behind its ids."""
    subword: bool
    hold: bool | None
    words: int
    default_attempts: bool
    """Otherwise it has so many attempts that running out of them is never an excuse."""
    priority: int
    tenant: str
    cancel_after: int | None
    """A count of events, as are the next two."""
    reconnect_after: int | None
    stall_after: int | None

    @classmethod
    def draw(cls, seed, number, *, subword=False, partial_failures=False):
        dice = random.Random(f"{seed} job {number}")

        def chance(share):
            return dice.random() < share

        # The longest overflow what a client buffers for a stalled reader.
        [words] = dice.choices([dice.randint(1, 24), dice.randint(60, 200), 1500], [900, 98, 2])
        words = MODEL["length"] if subword else words
        gateway, detached = dice.choice([None, None, 0, 1]), chance(0.35)
        detached_by_sdk = detached and gateway is None  # `submit` makes only streamed chats
        route = CHAT if detached_by_sdk else dice.choice([CHAT, CHAT, RESPONSES, MESSAGES])
        streamed = chance(0.8) or detached_by_sdk
        return cls(
            number=number,
            route=route,
            gateway=gateway,
            detached=detached,
            streamed=streamed,
            sampled=chance(0.7),
            thinks=chance(0.5),
            shape=dice.choices(["text", "tools", "json"], [55, 25, 20])[0],
            stop=chance(0.2) and subword and route != RESPONSES,
            subword=subword,
            hold=dice.choices([None, True, False], [8, 1, 1])[0],
            words=words,
            default_attempts=chance(0.5) and partial_failures,
            priority=dice.choices([-1, 0, 1], [3, 6, 1])[0],
            tenant=f"tenant-{dice.randrange(4)}",
            cancel_after=dice.randint(0, words) if streamed and chance(0.06) else None,
            reconnect_after=dice.randint(1, words) if streamed and detached and chance(0.3) else None,
            stall_after=dice.randint(1, min(words, 9)) if chance(0.01) or words > 200 else None,
        )

    @property
    def fragile(self):
        """Whether losing its worker or engine in mid-answer may leave no faithful way on."""
        replayable = not self.sampled and self.route == CHAT
        return self.streamed and self.shape == "tools" and self.hold is False and not replayable

    @property
    def thoughts(self):
        """How many of its words are reasoning."""
        return min(MODEL["reasoning"], self.words) if self.thinks else 0

    @property
    def calls(self):
        return min(MODEL["tool_calls"], self.words - self.thoughts) if self.shape == "tools" else 0

    @property
    def prompt(self):
        return f"question {self.number}"

    @property
    def body(self):
        """The request, without `stream`."""
        build = {CHAT: self._chat, RESPONSES: self._responses, MESSAGES: self._messages}[self.route]
        fields = build(_NEVER_REACHED if self.subword else self.words)
        return {"model": "m", "temperature": int(self.sampled)} | {k: v for k, v in fields.items() if v}

    def _chat(self, limit):
        return {
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": self.prompt},
            ],
            "max_tokens": limit,
            "stop": self.stop and ["never written"],
            "chat_template_kwargs": not self.thinks and {"enable_thinking": False},
            "tools": self.shape == "tools"
            and [{"type": "function", "function": {"name": "note", "parameters": _SCHEMA}}],
            "response_format": self.shape == "json"
            and {"type": "json_schema", "json_schema": {"name": "note", "schema": _SCHEMA}},
        }

    def _responses(self, limit):
        return {
            "instructions": "Be brief.",
            "input": self.prompt,
            "max_output_tokens": limit,
            "reasoning": not self.thinks and {"effort": "none"},
            "tools": self.shape == "tools" and [{"type": "function", "name": "note", "parameters": _SCHEMA}],
            "text": self.shape == "json"
            and {"format": {"type": "json_schema", "name": "note", "schema": _SCHEMA}},
        }

    def _messages(self, limit):
        return {
            "system": "Be brief.",
            "messages": [{"role": "user", "content": self.prompt}],
            "max_tokens": limit,
            "stop_sequences": self.stop and ["never written"],
            "thinking": not self.thinks and {"type": "disabled"},
            "tools": self.shape == "tools" and [{"name": "note", "input_schema": _SCHEMA}],
            "output_config": self.shape == "json" and {"format": {"type": "json_schema", "schema": _SCHEMA}},
        }

    @property
    def options(self):
        options = {
            "timeout": TIMEOUT,
            "max_attempts": None if self.default_attempts else 50,
            "priority": self.priority,
            "preemptible": self.priority < 0,
            "hold": self.hold,
            "tenant": self.tenant,
            "idempotency_key": self.prompt if self.detached else None,
        }
        return {name: value for name, value in options.items() if value is not None}
