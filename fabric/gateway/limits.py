"""Bounds the open requests and the request bytes that this process holds, per tenant and in total."""

from typing import Self

from fabric.gateway.errors import RateLimited
from fabric.gateway.settings import GatewaySettings


class _Capacity:
    """A tenant may take a share of what the other tenants leave, so some is always left for the next.

    With no keys there are no tenants to keep apart. The tenant is then None, and may take it all.
    """

    def __init__(self, total: int, share: float, unit: str, flag: str) -> None:
        self._total, self._share, self._unit, self._flag = total, share, unit, flag
        self._used = 0
        self._by_tenant: dict[str | None, int] = {}

    def take(self, tenant: str | None, amount: int) -> None:
        held = self._by_tenant.get(tenant, 0)
        available = self._total - (self._used - held)
        if tenant is not None and held + amount > (share := int(available * self._share)):
            raise RateLimited(
                f"This tenant is at its limit of {share:,} {self._unit} on this gateway "
                f"(--tenant-share of {self._flag}). Try again when some of its requests have ended"
            )
        if held + amount > available:
            raise RateLimited(
                f"This gateway is at its limit of {self._total:,} {self._unit} ({self._flag}). Try again"
            )
        self._used += amount
        self._by_tenant[tenant] = held + amount

    def give_back(self, tenant: str | None, amount: int) -> None:
        self._used -= amount
        if held := self._by_tenant.pop(tenant, 0) - amount:
            self._by_tenant[tenant] = held


class TenantLimits:
    def __init__(self, settings: GatewaySettings, max_requests: int) -> None:
        share = settings.tenant_share
        self.max_body = settings.max_body
        self.requests = _Capacity(max_requests, share, "open requests", "--max-connections")
        self.bytes = _Capacity(settings.buffer_limit, share, "bytes of request bodies", "--max-buffered")


class Reservation:
    """One open request, and the bytes of its body. Entering it, or growing it, may raise RateLimited."""

    def __init__(self, limits: TenantLimits, tenant: str | None) -> None:
        self._limits, self._tenant = limits, tenant
        self._bytes = 0

    def __enter__(self) -> Self:
        self._limits.requests.take(self._tenant, 1)
        return self

    def __exit__(self, *_: object) -> None:
        self._limits.requests.give_back(self._tenant, 1)
        self.release_bytes()

    def grow_to(self, size: int) -> None:
        if size > self._bytes:
            self._limits.bytes.take(self._tenant, size - self._bytes)
            self._bytes = size

    def release_bytes(self) -> None:
        if self._bytes:
            self._limits.bytes.give_back(self._tenant, self._bytes)
            self._bytes = 0
