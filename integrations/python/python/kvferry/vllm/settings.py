"""The operator's settings, from `kv_connector_extra_config`."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from .._native import DirectoryConfig
from ..errors import ConfigError

Seconds = Annotated[float, pydantic.Field(gt=0, le=86_400)]


Size = Annotated[pydantic.ByteSize, pydantic.Field(lt=1 << 62)]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


class DirectorySettings(_Strict):
    url: str
    tenant: str = ""
    lease: Seconds = 10
    timeout: Seconds = 0.25
    holder_timeout: Seconds = 2

    def config(self, group: str | None = None) -> DirectoryConfig:
        return DirectoryConfig(group=group, **self.model_dump())


class StoreSettings(_Strict):
    """Sizes are each worker's."""

    host_bytes: Size = pydantic.ByteSize(0)
    disk_path: Path | None = None
    disk_bytes: Size = pydantic.ByteSize(0)
    write_behind: Size | None = None
    weights: str | None = None
    directory: DirectorySettings | None = None

    def model_post_init(self, _context: object) -> None:
        if (self.disk_path is None) != (self.disk_bytes == 0):
            raise ValueError("give `disk_path` and `disk_bytes` together")
        if self.host_bytes + self.disk_bytes == 0:
            raise ValueError("give `host_bytes`, or `disk_path` and `disk_bytes`")


class Settings(_Strict):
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
    store: StoreSettings | None = None

    @classmethod
    def read(cls, extra_config: Mapping[str, Any]) -> Self:
        try:
            settings: Self = cls.model_validate(extra_config)
        except pydantic.ValidationError as error:
            places = [(".".join(map(str, it["loc"])), it["msg"]) for it in error.errors()]
            problems = "; ".join(f"`{place}`: {problem}" for place, problem in places)
            raise ConfigError(
                f"kv_connector_extra_config is not valid: {problems}. "
                f"kvferry's settings are {', '.join(cls.model_fields)}, "
                f"and those of `store` are {', '.join(StoreSettings.model_fields)}"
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
