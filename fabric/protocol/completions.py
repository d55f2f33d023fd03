"""OpenAI's Completions API. Its chunks are chat's, with `text` in place of a message."""

from fabric.protocol.chat import ChatAccumulator, ChatApi
from fabric.protocol.json import Json


class CompletionsApi(ChatApi):
    _object = "text_completion"

    def _output(self, choice: ChatAccumulator) -> Json:
        return {"text": choice.text}
