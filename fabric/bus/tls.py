"""A TLS context from redis-py's `ssl_*` options, whichever version of redis-py is installed."""

import functools
import operator
import os
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple

from fabric.errors import InvalidRequest

_VERIFY_MODES = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}


class TlsSettings(NamedTuple):
    """Each field is the option of that name, less its `ssl_`."""

    ca_certs: str | None = None
    ca_path: str | None = None
    ca_data: str | None = None
    certfile: str | None = None
    keyfile: str | None = None
    password: str | None = None
    cert_reqs: ssl.VerifyMode = ssl.CERT_REQUIRED
    check_hostname: bool = True
    include_verify_flags: int = 0
    exclude_verify_flags: int = 0
    min_version: ssl.TLSVersion | None = None
    ciphers: str | None = None


OPTIONS = tuple(f"ssl_{field}" for field in TlsSettings._fields)


def parse(options: Mapping[str, Any]) -> TlsSettings:
    given = {name.removeprefix("ssl_"): options[name] for name in OPTIONS if name in options}
    try:
        mode = given.get("cert_reqs", "required") or ssl.CERT_NONE  # to redis-py, None means no check
        given["cert_reqs"] = _VERIFY_MODES[mode] if isinstance(mode, str) else mode
        for name in ("include_verify_flags", "exclude_verify_flags"):
            if isinstance(flags := given.get(name) or (), str):  # redis-py 6 leaves them as text
                flags = [ssl.VerifyFlags[flag.strip()] for flag in flags.strip("[]").split(",")]
            given[name] = functools.reduce(operator.or_, map(int, flags), 0)
        if given.get("min_version") is not None:
            given["min_version"] = ssl.TLSVersion(int(given["min_version"]))
    except (KeyError, ValueError):
        raise InvalidRequest(
            "A TLS option for Redis has an unknown value. Check ssl_cert_reqs (none, optional or required), "
            "ssl_min_version, and the names of any verify flags."
        ) from None
    return TlsSettings(**given)


def context(settings: TlsSettings) -> ssl.SSLContext:
    """Building one takes tens of milliseconds, so it is kept until a certificate is renewed on disk."""
    paths = (settings.ca_certs, settings.ca_path, settings.certfile, settings.keyfile)
    return _build(settings, tuple(os.stat(path).st_mtime_ns for path in paths if path))


@functools.lru_cache(maxsize=8)
def _build(settings: TlsSettings, _file_times: tuple[int, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.check_hostname = bool(settings.check_hostname) and settings.cert_reqs != ssl.CERT_NONE
    context.verify_mode = settings.cert_reqs
    flags = (int(context.verify_flags) | settings.include_verify_flags) & ~settings.exclude_verify_flags
    context.verify_flags = ssl.VerifyFlags(flags)
    if settings.certfile:
        # With no password at all, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(settings.certfile, settings.keyfile, settings.password or "")
    if settings.ca_certs or settings.ca_path or settings.ca_data:
        context.load_verify_locations(settings.ca_certs, settings.ca_path, settings.ca_data)
    if settings.min_version is not None:
        context.minimum_version = settings.min_version
    if settings.ciphers:
        context.set_ciphers(settings.ciphers)
    return context
