"""Servers that are reached in other ways than open TCP. `client` keeps its way in, for the test's use."""

import tempfile
from pathlib import Path
from urllib.parse import quote, urlencode

import trustme

from tests.support.ports import free_port
from tests.support.servers import RedisServer


class TlsRedis(RedisServer):
    """Demands a client certificate. `ca`, `cert` and `key` are the files that `url` names."""

    def __init__(self, folder, *flags):
        self.tls_port = free_port()
        self.ca, self.cert, self.key = (folder / f"{self.tls_port}-{n}.pem" for n in ("ca", "cert", "key"))
        authority = trustme.CA()
        leaf = authority.issue_cert("127.0.0.1", "localhost")
        authority.cert_pem.write_to_path(self.ca)
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)
        config = (
            f'tls-port {self.tls_port}\ntls-ca-cert-file "{self.ca}"\n'
            f'tls-cert-file "{self.cert}"\ntls-key-file "{self.key}"'
        )
        super().__init__(folder, *flags, config=config)
        self.url = self.url_as()

    def url_as(self, user=None, password=""):
        login = f"{user}:{quote(password, safe='')}@" if user else ""
        files = urlencode({"ssl_ca_certs": self.ca, "ssl_certfile": self.cert, "ssl_keyfile": self.key})
        return f"rediss://{login}127.0.0.1:{self.tls_port}?{files}"


class AclRedis(RedisServer):
    """`url` logs in as a user with these rules, whose password needs escaping."""

    USER, PASSWORD = "fabric", "p@ss/w:rd"

    def __init__(self, folder, *flags, rules="~fabric:* &fabric:* +@all"):
        super().__init__(folder, *flags, config=f"user {self.USER} on >{self.PASSWORD} {rules}")
        self.url = f"redis://{self.USER}:{quote(self.PASSWORD, safe='')}@127.0.0.1:{self.port}"


class UnixRedis(RedisServer):
    def __init__(self, folder, *flags):
        # A test's own folder can be longer than the hundred or so bytes that a socket's path may have.
        self._short = tempfile.TemporaryDirectory()
        path = Path(self._short.name, "redis.sock")
        super().__init__(folder, *flags, "--unixsocket", path)
        self.url = f"unix://{path}"
