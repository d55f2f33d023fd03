"""Files and batches through the official client, which is made to check the shape of every reply."""

import asyncio
import contextlib
import json

import obstore
import openai
from msgspec.structs import replace
from obstore.store import LocalStore

from fabric.bus import Bus
from fabric.bus.file_index import FileIndex
from fabric.bus.schema.files import BatchRecord, FileRecord
from fabric.testing import read
from tests.support import until

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


class Store:
    """A place for files, and the gateways that use it."""

    def __init__(self, rig, s3=None, name="files"):
        self._rig = rig
        if s3:
            self.url, self.env = s3.new_url(), s3.env()
            self.objects = s3.store(self.url)
        else:
            self.folder = rig.folder / name
            self.url, self.env = str(self.folder), {}
            self.objects = LocalStore(self.folder, mkdir=True)

    def gateway(self, *flags, **options):
        """Its process, with a client as `.api`."""
        gateway = self._rig.gateway("--files", self.url, *flags, **{"env": self.env} | options)
        gateway.api = client(self._rig, gateway.url)
        return gateway

    def paths(self):
        listed = obstore.list(self.objects).collect()
        return sorted(each["path"] for each in listed if each["path"] != "store-id")


def client(rig, url, key="-", **options):
    options |= {"max_retries": 0, "_strict_response_validation": True}
    return rig.own(openai.OpenAI(base_url=f"{url}/v1", api_key=key, **options))


def request(number, text=None, **body):
    """The answer's length tells which request it belongs to."""
    messages = [{"role": "user", "content": text or f"question {number}"}]
    body = {"model": "m", "messages": messages, "max_tokens": 1 + number % 7} | body
    return {"custom_id": f"r{number}", "method": "POST", "url": CHAT, "body": body}


def requests(count, held=()):
    """An engine that was given `hold` stands still on those that are `held`."""
    return [request(n, f"wait {n}" if n in held else None) for n in range(count)]


def hold(engine):
    engine.inject("hold", when="wait ", times=None)


def jsonl(lines):
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def upload(api, content, name="input.jsonl", **options):
    return api.files.create(file=(name, content), **{"purpose": "batch"} | options)


def start(api, lines, **options):
    file = upload(api, lines if isinstance(lines, bytes) else jsonl(lines))
    options = {"endpoint": CHAT, "completion_window": "24h"} | options
    return api.batches.create(input_file_id=file.id, **options)


def when(api, batch, condition):
    """The batch, once the condition holds for it."""
    return until(lambda: condition(now := api.batches.retrieve(batch.id)) and now)


def ended(api, batch):
    return when(api, batch, lambda now: now.status in ENDED)


def completed(api, batch, count):
    return when(api, batch, lambda now: now.request_counts.completed >= count)


def waiting(api, batch, cause):
    return when(api, batch, lambda now: cause in (now.waiting_for or ""))


def results(api, batch):
    """The lines of the output file and of the error file by custom_id. Checks that each request has one."""
    output, errors = (
        [json.loads(line) for line in api.files.content(id).text.splitlines()] if id else []
        for id in (batch.output_file_id, batch.error_file_id)
    )
    counts = batch.request_counts
    assert (len(output), len(errors)) == (counts.completed, counts.failed)
    for field in ("id", "custom_id"):
        assert len({line[field] for line in output + errors}) == len(output + errors) == counts.total
    return ({line["custom_id"]: line for line in lines} for lines in (output, errors))


def assert_all_answered(api, batch, count):
    batch = ended(api, batch)
    assert (batch.status, batch.errors, batch.error_file_id) == ("completed", None, None)
    output, _ = results(api, batch)
    lengths = {id: read(text_of(line)).tokens for id, line in output.items()}
    assert lengths == {f"r{n}": 1 + n % 7 for n in range(count)}
    assert batch.usage.output_tokens == sum(lengths.values())
    return batch


def text_of(line):
    return line["response"]["body"]["choices"][0]["message"]["content"]


def codes(lines):
    return {line["error"]["code"] for line in lines.values()}


def rewrite(rig, id, **fields):
    """Changes the record of a file or a batch, to spare a test a long wait. Returns it."""

    async def change():
        async with contextlib.aclosing(Bus(rig.url)) as bus:
            kind = FileRecord if id.startswith("file-") else BatchRecord
            return await FileIndex(bus).update(kind, id, lambda record, _: replace(record, **fields))

    record = asyncio.run(change())
    assert record
    return record
