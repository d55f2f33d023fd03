#!/usr/bin/env python3
"""Makes a password for each Redis user: users.acl for the server, and USER.env for those who log in."""

import argparse
import hashlib
import secrets
import sys
from pathlib import Path
from string import Template
from urllib.parse import urlsplit

HERE = Path(__file__).parent
USERS = ("admin", "gateway", "worker", "client")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="redis://redis:6379", help="default: %(default)s")
    parser.add_argument("--into", type=Path, default=HERE / "secrets", help="default: deploy/secrets")
    given = parser.parse_args()
    scheme, _, address = given.url.partition("://")
    if not scheme.startswith("redis") or not address or "@" in urlsplit(given.url).netloc:
        sys.exit("Give Redis's URL with no login, such as redis://HOST:6379.")
    try:
        given.into.mkdir(mode=0o700)
    except OSError as error:
        sys.exit(f"Cannot make {given.into}: {error.strerror}. Passwords only go into a new folder.")

    digests = {}
    for user in USERS:
        password = secrets.token_hex(32)
        digests[user] = hashlib.sha256(password.encode()).hexdigest()
        login = given.into / f"{user}.env"
        login.touch(mode=0o600)
        login.write_text(f"FABRIC_REDIS_URL={scheme}://{user}:{password}@{address}\n", encoding="utf-8")
    acl = given.into / "users.acl"
    acl.write_text(Template((HERE / "redis/users.acl.template").read_text()).substitute(digests))
    acl.chmod(0o644)  # it holds only digests, and a container's Redis reads it as another user


if __name__ == "__main__":
    main()
