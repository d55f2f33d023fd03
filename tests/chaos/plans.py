"""What each job asks for, and how its caller behaves."""

import random
from dataclasses import dataclass

TIMEOUT = 90
"""No fault lasts nearly this long, so a job that reaches it has hung."""

_TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]


@dataclass(frozen=True)
class Plan:
    number: int
    gateway: int | None
    """Which gateway it goes to first. None is the SDK."""
    detached: bool
    streamed: bool
    sampled: bool
    tool: bool
    hold: bool
    tokens: int
    priority: int
    tenant: str
    cancel_after: int | None
    """A count of events, as are the next two."""
    reconnect_after: int | None
    stall_after: int | None

    @classmethod
    def draw(cls, seed, number):
        dice = random.Random(f"{seed} job {number}")

        def chance(share):
            return dice.random() < share

        # The longest overflow what a client buffers for a stalled reader.
        [tokens] = dice.choices([dice.randint(1, 24), dice.randint(60, 200), 1500], [900, 98, 2])
        gateway, detached, tool = dice.choice([None, None, 0, 1]), chance(0.35), chance(0.2)
        streamed = chance(0.8) or (detached and gateway is None)
        return cls(
            number=number,
            gateway=gateway,
            detached=detached,
            streamed=streamed,
            sampled=chance(0.7),
            tool=tool,
            hold=tool and chance(0.5),
            tokens=tokens,
            priority=dice.choices([-1, 0, 1], [3, 6, 1])[0],
            tenant=f"tenant-{dice.randrange(4)}",
            cancel_after=dice.randint(0, tokens) if streamed and chance(0.06) else None,
            reconnect_after=dice.randint(1, tokens) if streamed and detached and chance(0.3) else None,
            stall_after=dice.randint(1, min(tokens, 9)) if chance(0.01) or tokens > 200 else None,
        )

    @property
    def fragile(self):
        """Whether losing its worker or engine in mid-answer leaves no faithful way on."""
        return self.streamed and self.sampled and self.tool and not self.hold

    @property
    def prompt(self):
        return f"question {self.number}"

    @property
    def fields(self):
        """Of the request's body."""
        tools = {"tools": _TOOLS} if self.tool else {}
        return {"model": "m", "max_tokens": self.tokens, "temperature": int(self.sampled), **tools}

    @property
    def options(self):
        """There are attempts enough that running out of them is never an excuse."""
        key = {"idempotency_key": self.prompt} if self.detached else {}
        return key | {
            "timeout": TIMEOUT,
            "max_attempts": 50,
            "priority": self.priority,
            "preemptible": self.priority < 0,
            "hold": self.hold,
            "tenant": self.tenant,
        }
