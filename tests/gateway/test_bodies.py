"""How bodies are read: forms, and JSON of which only a few fields are wanted."""

import json

import pytest

from fabric.errors import InvalidRequest
from fabric.gateway.parsing import has_miscased_model, parse_body
from fabric.jobs import Request
from fabric.protocol import routes
from fabric.protocol.body import with_model
from fabric.protocol.multipart import MultipartForm
from tests.gateway.web import form

FORM = "multipart/form-data; boundary=xYz"


@pytest.mark.parametrize("filename", [b"take1; name=model; v2.wav", b'a\\"; name=\\"model', b"model"])
def test_a_files_name_is_not_a_fields_name(filename):
    def body(model):
        return form(file=b"audio", model=model)[0].replace(b'"file"', b'"file"; filename="%b"' % filename)

    request = parse_body(routes.TRANSCRIPTIONS, FORM, body(b"alias"), {})
    assert request.model == "alias"
    assert with_model(request, "alias") == body(b"alias")
    assert with_model(request, "whisper") == body(b"whisper")


def test_a_missing_field_is_added_and_an_empty_one_is_filled():
    expected = form(model=b"m", file=b"\r\n\r\n")[0]
    for body, _ in form(file=b"\r\n\r\n"), form(model=b"", file=b"\r\n\r\n"):
        assert MultipartForm(body, FORM).with_field("model", "m") == expected


def test_a_form_that_parsers_would_read_differently_is_refused():
    whole, second = form(model=b"m")[0], form(model=b"other")[0]
    many = form(**{f"f{n}": b"" for n in range(257)})[0]
    for body in whole + second, form(file=b"x\n" + second)[0], form(file=b"x" + second[:-9])[0], many:
        with pytest.raises(InvalidRequest, match="form"):
            parse_body(routes.TRANSCRIPTIONS, FORM, body, {})


@pytest.mark.parametrize("text", ["\ud83d", "\ude00 \\ud83d \ud83d\ude00"])
def test_a_lone_surrogate_survives_an_alias(text):
    body = json.dumps({"input": text, "model": "alias", "stream": True}).encode()
    request = parse_body(routes.RESPONSES, "", body, {})
    assert (request.model, request.streamed, has_miscased_model(request)) == ("alias", True, False)
    assert with_model(request, "alias") == body
    assert json.loads(with_model(request, "m")) == json.loads(body) | {"model": "m"}


@pytest.mark.parametrize("key", [b"Model", b"MODEL", b"modeL", rb"\u004dodel"])
@pytest.mark.parametrize("value", [b'"other"', b"null", rb'"\ud83d"'])
def test_any_other_spelling_of_model_is_found(key, value):
    assert has_miscased_model(Request(routes.CHAT, b'{"model": "m", "%b": %b}' % (key, value)))


@pytest.mark.parametrize("route", [routes.SCORE, routes.TOKENIZE])
def test_a_services_own_score_or_tokenize_gets_no_model_added(route):
    assert with_model(Request(route, b'{"text": "a"}', "service"), "service") == b'{"text": "a"}'
    assert with_model(Request(route, b'{"model":"alias"}', "alias"), "m") == b'{"model":"m"}'
