"""The operator's settings, from `kv_connector_extra_config`."""

import ipaddress
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from ..errors import ConfigError

Seconds = Annotated[float, pydantic.Field(gt=0, le=86_400)]


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    host: pydantic.IPvAnyAddress = ipaddress.ip_address("127.0.0.1")
    port: Annotated[int, pydantic.Field(ge=0, le=65_535)] = 0
    allowed_hosts: tuple[pydantic.IPvAnyNetwork, ...] | None = None
    kv_lease_duration: Seconds = 30
    load_timeout: Seconds = 60
    transport: Literal["ucx", "tcp"] | None = None
    lane: Literal["packed", "mapped", "put", "read", "staged"] | None = None
    gpu_sms: pydantic.PositiveInt | None = None
    copy_engines: bool = False
    tcp_streams: Annotated[int, pydantic.Field(ge=0, le=16)] | None = None
    net_devices: str | None = None
    checksums: bool = False

    @classmethod
    def read(cls, extra_config: Mapping[str, Any]) -> Self:
        try:
            settings: Self = cls.model_validate(extra_config)
        except pydantic.ValidationError as error:
            problems = "; ".join(f"`{it['loc'][0]}`: {it['msg']}" for it in error.errors())
            raise ConfigError(
                f"kv_connector_extra_config is not valid: {problems}. "
                f"kvferry's settings are {', '.join(cls.model_fields)}"
            ) from None
        if settings.host.is_unspecified:
            raise ConfigError("`host` is given to decode, so name an address that it can reach")
        return settings

    def allows(self, host: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
        """Whether decode may dial `host`."""
        if self.allowed_hosts is None:
            return host.is_loopback or host == self.host
        return any(host in network for network in self.allowed_hosts)

    def listen(self, worker: int) -> str:
        """The address for the server's worker with this index."""
        host = f"[{self.host}]" if self.host.version == 6 else str(self.host)
        return f"{host}:{self.port and self.port + worker}"
