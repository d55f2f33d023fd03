"""The official client's batch flow against `fabric up` and the small real model."""

import pytest

from fabric.local.models import served_name
from tests.batch_api.users import client, ended, request, results, start, text_of
from tests.local.test_up import Up
from tests.support import until
from tests.support.model import QUESTION, is_answer, model, model_env


@pytest.mark.real
@pytest.mark.parametrize("on_s3", [False, True], ids=["no flag", "s3"])
def test_the_whole_flow(request, rig, on_s3):
    s3 = request.getfixturevalue("s3") if on_s3 else None
    up = Up(rig, *(["--files", s3.new_url()] if s3 else []), env=model_env() | (s3.env() if s3 else {}))
    api = client(rig, str(up.client().base_url).removesuffix("/v1/"))
    until(lambda: api.models.list().data)

    batch = ended(api, start(api, lines()))
    assert (batch.status, batch.model) == ("completed", api.models.list().data[0].id)
    output, errors = results(api, batch)
    assert [is_answer(text_of(line)) for line in output.values()] == [True] * 6
    assert errors["r6"]["response"]["status_code"] == 400
    assert batch.usage.total_tokens == sum(
        o["response"]["body"]["usage"]["total_tokens"] for o in output.values()
    )
    assert [api.files.delete(file.id).deleted for file in api.files.list()] == [True] * 3
    up.process.terminate()
    assert up.ended() == 0


def lines():
    body = {"model": served_name(model()), "temperature": 0, "max_tokens": 10}
    return [*(request(n, QUESTION, **body) for n in range(6)), request(6, **body | {"temperature": "hot"})]
