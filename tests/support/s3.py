"""A real S3 server: conda-forge's SeaweedFS, on loopback."""

import contextlib
import json
import secrets
from datetime import timedelta
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from fabric.local import programs
from tests.support.ports import free_port
from tests.support.processes import Process

SEAWEEDFS = programs.Package("weed", "seaweedfs >=4.18")
BUCKET = "fabric"
_KEY, _SECRET = "test-key", "test-secret"


class S3Server(Process):
    """It has one bucket. `env` gives a client its endpoint and credentials, so none looks for its own."""

    def __init__(self, folder: Path):
        self.port = free_port()
        identity = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
        flags = {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "master.raftHashicorp": "true",  # elects its one master sooner
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "100ms",
            "volume.max": 16,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3.localSocket": "s3.sock",
            "s3.config": folder / "s3.json",
            "s3.port": self.port,
            "s3.port.iceberg": 0,
            **{f"{role}.port": free_port() for role in ("master", "volume", "filer")},
            **{f"{role}.port.grpc": free_port() for role in ("master", "volume", "filer", "s3")},
        }
        argv = [programs.find(SEAWEEDFS), "server", "-s3", *(f"-{name}={to}" for name, to in flags.items())]
        super().__init__(argv, folder / "seaweedfs.log")
        self.until(self._takes_writes)

    def env(self, port=None):
        """With a port, for a client that comes through a proxy."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_REGION": "us-east-1",
        }

    def new_url(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}/files"

    def store(self, url):
        return S3Store.from_url(
            url,
            config={name.lower(): value for name, value in self.env().items()},
            client_options={"allow_http": True},
            retry_config={"max_retries": 0, "retry_timeout": timedelta(seconds=5)},
        )

    def _takes_writes(self):
        """An administrator's first write creates the bucket."""
        with contextlib.suppress(BaseError, OSError):
            return obstore.put(self.store(f"s3://{BUCKET}"), "ready", b"yes")
        return False
