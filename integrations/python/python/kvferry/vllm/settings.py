"""The operator's settings, from `kv_connector_extra_config`."""

import fnmatch
import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from .._native import DirectoryConfig, TlsConfig
from ..errors import ConfigError

Seconds = Annotated[float, pydantic.Field(gt=0, le=86_400)]
Size = Annotated[pydantic.ByteSize, pydantic.Field(lt=1 << 62)]
Port = Annotated[int, pydantic.Field(ge=0, le=65_535)]
# It needs a letter, so that a mistyped network is not taken for one.
NamePattern = Annotated[str, pydantic.Field(pattern=r"^[\w.*-]*[a-zA-Z][\w.*-]*$")]
Host = ipaddress.IPv4Address | ipaddress.IPv6Address | str


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


class TlsSettings(_Strict):
    certificate: Path
    key: Path
    authority: Path
    peer_name: str | None = None

    def config(self) -> TlsConfig:
        return TlsConfig(**self.model_dump())


class DirectorySettings(_Strict):
    url: str
    tenant: str = ""
    lease: Seconds = 10
    timeout: Seconds = 0.25
    holder_timeout: Seconds = 2
    tls: TlsSettings | None = None

    def config(self, engines_tls: TlsSettings | None, group: str | None = None) -> DirectoryConfig:
        tls, rest = self.tls or engines_tls, self.model_dump(exclude={"tls"})
        return DirectoryConfig(group=group, tls=tls and tls.config(), **rest)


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
    port: Port = 0
    advertise: NamePattern | pydantic.IPvAnyAddress | None = None
    ports: tuple[Port, Port] | None = None
    http_port: Port | None = None
    secret_file: Path | None = None
    tls: TlsSettings | None = None
    allowed_hosts: tuple[NamePattern | pydantic.IPvAnyNetwork, ...] | None = None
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
        return settings

    def allows(self, host: Host) -> bool:
        """Whether decode may dial `host`. Only a name allows a name, since DNS may change."""
        if self.allowed_hosts is None:
            is_loopback = not isinstance(host, str) and host.is_loopback
            return is_loopback or host in (self.host, self.advertise)
        if isinstance(host, str):
            patterns = [it.lower() for it in self.allowed_hosts if isinstance(it, str)]
            return any(fnmatch.fnmatchcase(host.lower(), pattern) for pattern in patterns)
        return any(host in it for it in self.allowed_hosts if not isinstance(it, str))

    def address(self, first_port: int, worker: int) -> str:
        """The address for the server's worker with this index."""
        host = f"[{self.host}]" if self.host.version == 6 else str(self.host)
        return f"{host}:{first_port and first_port + worker}"
