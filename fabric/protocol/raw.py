"""Any route whose API the fabric does not parse, such as embeddings, audio or a service's own."""

from collections.abc import Iterator

from fabric.protocol.base import ApiFormat
from fabric.protocol.json import Json


class RawApi(ApiFormat):
    def _fold(self, events: Iterator[Json]) -> Json:
        """By convention the last event holds the whole result, as a transcription's does."""
        last: Json = {}
        for event in events:
            last = event
        result: Json = last.get("response", last)
        return result
