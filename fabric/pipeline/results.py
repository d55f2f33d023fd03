"""The data that steps exchange, and what a run returns."""

from dataclasses import dataclass
from typing import Any

from fabric.sdk.results import Usage

Data = dict[str, Any]
"""A step's input, its output, or a part of that."""

BLACK_LIST = "downstream_black_list"
"""The output key with which a step prunes its successors. The name is OPEA's."""


def text_of(data: Data) -> str:
    return text if isinstance(text := data.get("text"), str) else ""


@dataclass(frozen=True, slots=True)
class Part:
    """Output as it appears: a token, what a step made of one sentence, or a step's whole output."""

    step: str
    data: Data
    final: bool
    """Whether it belongs to the pipeline's answer, and not to a step on the way there."""

    @property
    def text(self) -> str:
        """What it adds to the answer's text. Any step's own text is in `data`."""
        return text_of(self.data) if self.final else ""


class Outputs(dict[str, Data]):
    """The output of each step that ran, by name, in the order in which they were added."""

    final: dict[str, Data]
    """The outputs that went to no other step: of the last steps, and of any that pruned all successors."""
    usage: Usage
    """The sum over the run's model steps."""

    @property
    def text(self) -> str:
        """The texts of the final outputs, with a blank line between two."""
        return "\n\n".join(filter(None, map(text_of, self.final.values())))
