"""Redis's contents as JSON, written with plain commands so that any Redis or Valkey can load them.

An RDB file or DUMP would tie a recording to one server's version, and nobody could review it.
"""

import re

YEAR = 365 * 86_400

# Unix seconds, or the first ten digits of a time in milliseconds or microseconds.
_SECONDS = re.compile(r"(?<![0-9A-Za-z])[0-9]{10}")


def shift(text, recorded, now):
    """Moves every Unix time in the text forward, as if it had been recorded at `now`.

    Times are in JSON values, scores, stream ids, attempt tokens and cursors. Adding whole seconds keeps
    their width, so byte offsets and MessagePack lengths stay right.
    """

    def moved(match):
        seconds = int(match[0])
        return str(seconds + now - recorded) if abs(seconds - recorded) < YEAR else match[0]

    return _SECONDS.sub(moved, text)


def dump(client):
    """Each key's type and value, and the milliseconds that it has left if it expires."""
    keys = {}
    for key in sorted(client.scan_iter()):
        kind = client.type(key).decode()
        keys[key] = {kind: _READERS[kind](client, key)}
        if (ttl := client.pttl(key)) > 0:
            keys[key]["ttl"] = ttl
    return _converted(keys, bytes, lambda data: data.decode(errors="surrogateescape"))


def load(client, keys):
    pipe = client.pipeline()
    for key, stored in _converted(keys, str, lambda text: text.encode(errors="surrogateescape")).items():
        match stored:
            case {b"string": value}:
                pipe.set(key, value)
            case {b"hash": fields}:
                pipe.hset(key, mapping=fields)
            case {b"list": items}:
                pipe.rpush(key, *items)
            case {b"set": members}:
                pipe.sadd(key, *members)
            case {b"zset": scores}:
                pipe.zadd(key, scores)
            case {b"stream": stream}:
                _write_stream(pipe, key, stream)
        if b"ttl" in stored:
            pipe.pexpire(key, stored[b"ttl"])
    pipe.execute()


def _read_stream(client, key):
    groups = {}
    for group in client.xinfo_groups(key):
        pending = client.xpending_range(key, group["name"], "-", "+", 1000)
        groups[group["name"]] = {
            "last_delivered": group["last-delivered-id"],
            "pending": {entry["message_id"]: entry["consumer"] for entry in pending},
        }
    last_id = client.xinfo_stream(key)["last-generated-id"]
    return {"entries": dict(client.xrange(key)), "last_id": last_id, "groups": groups}


def _write_stream(pipe, key, stream):
    for id, fields in stream[b"entries"].items():
        pipe.xadd(key, fields, id)
    pipe.execute_command("XSETID", key, stream[b"last_id"])
    for name, group in stream[b"groups"].items():
        pipe.xgroup_create(key, name, group[b"last_delivered"])
        for id, consumer in group[b"pending"].items():
            pipe.xclaim(key, name, consumer, 0, [id], force=True, justid=True)


_READERS = {
    "string": lambda client, key: client.get(key),
    "hash": lambda client, key: dict(sorted(client.hgetall(key).items())),
    "list": lambda client, key: client.lrange(key, 0, -1),
    "set": lambda client, key: sorted(client.smembers(key)),
    "zset": lambda client, key: dict(client.zrange(key, 0, -1, withscores=True)),
    "stream": _read_stream,
}


def _converted(value, kind, convert):
    """A copy of nested dicts and lists, with `convert` applied to each key and value of this kind."""
    if isinstance(value, dict):
        return {_converted(k, kind, convert): _converted(v, kind, convert) for k, v in value.items()}
    if isinstance(value, list):
        return [_converted(item, kind, convert) for item in value]
    return convert(value) if isinstance(value, kind) else value
