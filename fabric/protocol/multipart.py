"""Reads and sets the text fields of a multipart/form-data body, without copying the uploads beside them."""

import email.parser
from email.message import Message
from email.utils import collapse_rfc2231_value

_MAX_PARTS = 256
_MAX_HEADERS = 4096  # bytes, in one part


def is_multipart(content_type: str) -> bool:
    return content_type[:19].lower() == "multipart/form-data"


class MultipartForm:
    """Raises ValueError for a body that is not a whole form."""

    def __init__(self, body: bytes, content_type: str) -> None:
        header = Message()
        header["Content-Type"] = content_type
        boundary = header.get_boundary() if content_type.isascii() else None
        if not boundary:
            raise ValueError("The form's Content-Type names no boundary")
        self._body = body
        self._delimiter = f"--{boundary}".encode()
        self._start = body.find(self._delimiter)
        self._parts = self._split()

    def get(self, name: str) -> str | None:
        """The field's value. One that stands twice raises ValueError, since an engine might read either."""
        value = self._find(name)
        return self._body[value].decode(errors="replace") if value else None

    def with_field(self, name: str, text: str) -> bytes:
        """The body with this field replaced, or added as the first part."""
        body = memoryview(self._body)
        if value := self._find(name):
            return b"".join((body[: value.start], text.encode(), body[value.stop :]))
        part = f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{text}\r\n'.encode()
        return b"".join((body[: self._start], self._delimiter, part, body[self._start :]))

    def _find(self, name: str) -> slice | None:
        values = [value for part_name, value in self._parts if part_name == name]
        if len(values) > 1:
            raise ValueError(f"The form has two fields named {name}")
        return values[0] if values else None

    def _split(self) -> list[tuple[str, slice]]:
        """Each part's name, and where its value lies."""
        body, delimiter, start = self._body, self._delimiter, self._start
        parts: list[tuple[str, slice]] = []
        while start >= 0 and len(parts) <= _MAX_PARTS:
            start += len(delimiter)
            end = body.find(delimiter, start)
            if body.startswith(b"--", start) and end < 0:
                return parts
            # Parsers differ on a delimiter inside a line or after the last, so an engine might find a
            # field that we did not. Such a form is refused.
            if end < 0 or not body.endswith(b"\r\n", start, end):
                break
            blank = body.find(b"\r\n\r\n", start, min(end, start + _MAX_HEADERS))
            if blank < 0:
                raise ValueError("A part of the form has no end to its headers")
            parts.append((_field_name(body[start:blank]), slice(min(blank + 4, end - 2), end - 2)))
            start = end
        raise ValueError(f"The body is not a whole multipart form of at most {_MAX_PARTS} parts")


def _field_name(headers: bytes) -> str:
    parsed = email.parser.BytesHeaderParser().parsebytes(headers.lstrip())
    return collapse_rfc2231_value(parsed.get_param("name", "", "Content-Disposition"))
