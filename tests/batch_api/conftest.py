import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.register_assert_rewrite("tests.batch_api.users")

from fabric.bus import Bus  # noqa: E402
from fabric.bus.schema.layout import GATEWAY_KEYS  # noqa: E402
from tests.batch_api.users import Store  # noqa: E402
from tests.support.s3 import S3Server  # noqa: E402
from tests.support.stored import listed_key  # noqa: E402


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with contextlib.closing(S3Server(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def folder(rig):
    return Store(rig)


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, rig):
    return Store(rig, request.getfixturevalue("s3") if request.param == "s3" else None)


@pytest.fixture(autouse=True)
def _every_key_is_in_the_schema_and_expires(rig):
    async def strays():
        async with contextlib.aclosing(Bus(rig.url)) as bus:
            call, prefix, found = bus.pool("{keys}").call, f"{bus.prefix}{{keys}}:", []
            for key in await call("KEYS", f"{prefix}*"):
                listed = listed_key(key.decode().removeprefix(prefix), GATEWAY_KEYS)
                if not listed or (listed.lifetime == "expires" and await call("PTTL", key) == -1):
                    found.append(key)
            return found

    yield
    rig.redis.mend()
    with ThreadPoolExecutor() as thread:
        assert thread.submit(asyncio.run, strays()).result() == []
