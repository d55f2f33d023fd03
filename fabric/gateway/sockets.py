"""The socket that a gateway listens on, who can reach it, and what the system knows of sockets."""

import asyncio
import contextlib
import ipaddress
import socket
import sys

from fabric.bus.api_keys import ApiKeys
from fabric.core.session import Session
from fabric.errors import InvalidRequest
from fabric.gateway.settings import GatewaySettings

if sys.platform != "win32":
    import fcntl
    import resource
    import termios


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """A socket that does not listen yet. The kernel spreads connections over `shared` ones."""
    listener = None
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.socket(family)
        if shared:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise InvalidRequest(f"Cannot listen on {host} port {port}: {error}") from None
    return listener


def url_of(address: tuple[str, int]) -> str:
    host, port = address[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def needs_keys(listener: socket.socket, settings: GatewaySettings) -> bool:
    """Whether this socket always requires an API key, even if Redis later loses all keys."""
    return not (settings.no_auth or ipaddress.ip_address(listener.getsockname()[0]).is_loopback)


async def bind_checked(settings: GatewaySettings, session: Session) -> socket.socket:
    """Binds the gateway's address, unless that would open a fabric with no keys to the network."""
    listener = bind(settings.host, settings.port)
    try:
        if needs_keys(listener, settings) and not (await ApiKeys(session.bus).find("")).salt:
            raise InvalidRequest(
                f"Anyone who can reach {settings.host} could use this fabric. "
                "Make a key with `fabric keys create NAME`, or pass --no-auth"
            )
    except BaseException:
        listener.close()
        raise
    return listener


def descriptor_limit() -> int | None:
    """How many files this process may have open, if there is a limit."""
    if sys.platform == "win32":
        return None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def unsent_bytes(transport: asyncio.Transport) -> int:
    """The bytes that the client has not yet received.

    The kernel's buffer holds megabytes. Without counting it, a slow reader would look like a stalled one.
    """
    unsent = transport.get_write_buffer_size()
    if sys.platform == "linux" and (sock := transport.get_extra_info("socket")):
        with contextlib.suppress(OSError, ValueError):
            unsent += int.from_bytes(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return unsent
