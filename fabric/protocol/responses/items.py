"""The output items of a streamed response, and the parts inside them."""

from dataclasses import dataclass, field

from fabric.protocol.json import Json
from fabric.protocol.translation import EventKind


@dataclass(frozen=True)
class PartType:
    """One way to stream text inside an item, with the names that its events use."""

    name: str
    """The part's `type`."""
    events: str
    """The `type` of the text's events, less `.delta` or `.done`."""
    kind: EventKind
    item_type: str
    array: str = "content"
    """The item's field that holds such parts."""
    text_field: str = "text"

    def to_json(self, text: str) -> Json:
        extra: Json = {"annotations": [], "logprobs": []} if self is OUTPUT_TEXT else {}
        return {"type": self.name, self.text_field: text} | extra


OUTPUT_TEXT = PartType("output_text", "response.output_text", "text", "message")
REFUSAL = PartType("refusal", "response.refusal", "other_output", "message", text_field="refusal")
REASONING_TEXT = PartType("reasoning_text", "response.reasoning_text", "reasoning", "reasoning")
SUMMARY_TEXT = PartType(
    "summary_text", "response.reasoning_summary_text", "reasoning", "reasoning", "summary"
)
PART_TYPES = (OUTPUT_TEXT, REFUSAL, REASONING_TEXT, SUMMARY_TEXT)


@dataclass
class OutputPart:
    type: PartType
    index: int
    done_event: str | None
    """The `type` of the event that will close the part. None if it is closed, or no event opened it."""
    text_done: bool = False
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


@dataclass
class OutputItem:
    fields: Json
    """The item as its `added` event gave it, or its `done` event once there has been one."""
    index: int
    done: bool = False
    parts: list[OutputPart] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)

    @property
    def kind(self) -> EventKind:
        """The kind of the events that add and close the item."""
        if self.fields.get("type") in ("message", "reasoning"):
            return "structure"
        return "call" if self.fields.get("type") in ("function_call", "custom_tool_call") else "other_output"

    @property
    def open_part(self) -> OutputPart | None:
        """The part that further text would extend."""
        return self.parts[-1] if self.parts and not (self.done or self.parts[-1].text_done) else None

    def add_part(self, part_type: PartType, event: Json, done_event: str | None) -> OutputPart:
        index = event.get(f"{part_type.array}_index")
        if not isinstance(index, int):
            index = (
                self.parts[-1].index + 1 if self.parts and self.parts[-1].type.array == part_type.array else 0
            )
        self.parts.append(OutputPart(part_type, index, done_event))
        return self.parts[-1]

    def address(self, part: OutputPart | None = None) -> Json:
        """The fields by which an event refers to this item, or to one of its parts."""
        fields = {"item_id": self.fields.get("id"), "output_index": self.index}
        return fields | {f"{part.type.array}_index": part.index} if part else fields

    def to_json(self, status: str) -> Json:
        """The item with everything that was streamed into it."""
        arrays: dict[str, list[Json]] = {}
        for part in self.parts:
            arrays.setdefault(part.type.array, []).append(part.type.to_json(part.text))
        arguments = {"arguments": "".join(self.arguments)} if self.arguments else {}
        required: Json = {"summary": []} if self.fields.get("type") == "reasoning" else {}
        return required | self.fields | arrays | arguments | {"status": status}
