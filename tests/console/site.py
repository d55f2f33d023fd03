"""A fabric for the console to show, and calls to its gateway from outside the browser."""

import json
import urllib.parse
import urllib.request

from tests.support.waiting import PATIENCE, until

CHAT = "/v1/chat/completions"


class Site:
    def __init__(self, rig):
        self.rig = rig
        self.gateway = rig.gateway("--files", rig.folder / "files")
        self.url = self.gateway.url
        self.admin_key = None

    def worker(self, name, *flags, **settings):
        """Its simulated engine is `.engine`, and signs each token with the worker's name."""
        engine = self.rig.engine(name=name.replace("-", ""), **settings)
        worker = self.rig.worker(engine, "--name", name, *flags)
        worker.engine = engine
        return worker

    def call(self, method, path, body=None, *, key=None, headers=None):
        key = key or self.admin_key
        headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=PATIENCE) as reply:
            content = reply.read()
            return json.loads(content) if "json" in reply.headers.get("Content-Type", "") else content

    def admin(self, method, section, name="", body=None):
        path = f"/admin/v1/{section}/{urllib.parse.quote(name, safe='')}".rstrip("/")
        return self.call(method, path, body)

    def key(self, name, **settings):
        """Makes a key, and before the first one the admin key that later calls use."""
        if not self.admin_key:
            self.admin_key = self.admin("POST", "keys", body={"name": "root", "admin": True})["secret"]
            until(lambda: self.call("GET", "/v1/account")["key"])
        return self.admin("POST", "keys", body={"name": name, **settings})["secret"]

    def chat(self, *, key=None, headers=None, **fields):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], **fields}
        return self.call("POST", CHAT, body, key=key, headers=headers)

    def submit(self, *, key=None, headers=None, **fields):
        """Starts a detached, streamed job, and returns its id."""
        headers = {"Prefer": "respond-async"} | (headers or {})
        return self.chat(key=key, headers=headers, stream=True, **fields)["id"]

    def job(self, id):
        return self.admin("GET", "jobs", id)

    def finished(self, **options):
        """The id of a job that has ended."""
        id = self.submit(**options)
        until(lambda: self.job(id)["ended"])
        return id


def batch_file(count, model="m", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], **fields}
    lines = (
        json.dumps({"custom_id": f"r{n}", "method": "POST", "url": CHAT, "body": body}) for n in range(count)
    )
    return "\n".join(lines).encode()


def upload_batch(tab, name, content):
    tab.press("New batch")
    tab.field("File").set_input_files({"name": name, "mimeType": "application/jsonl", "buffer": content})
    tab.confirm("Upload and start")


def script_answer(engine, content, reasoning="", *, whole=True):
    """Has the engine's next answer be exactly this. Unless it is `whole`, it breaks off there."""

    def event(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        chunk = {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}
        return f"data: {json.dumps(chunk)}\n\n".encode()

    deltas = [{"role": "assistant", "reasoning": reasoning}, {"content": content}]
    ending = [event({}, "stop"), b"data: [DONE]\n\n"] if whole else []
    engine.reply(*map(event, deltas), *ending, route=CHAT, content_type="text/event-stream")
