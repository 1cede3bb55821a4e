"""What the scheduler's connector and the workers' connectors say to each other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

BlockTables = Sequence[Sequence[int]]
"""A request's block ids in each of vLLM's cache groups."""


@dataclass
class WorkerAddress(KVConnectorHandshakeMetadata):
    address: str
    block_tokens: int


@dataclass
class Remote:
    """Where decode finds a request's cache."""

    transfer_id: str
    sources: list[str]
    block_tokens: int


@dataclass
class Extent:
    """Some tokens of a prompt, and the blocks in which they lie on this server."""

    digest: bytes
    tokens: range
    tables: BlockTables


@dataclass
class Offer:
    """Offers a finished prompt, or finishes its stream. The worker reports the request as sent."""

    request_id: str
    transfer_id: str
    extent: Extent


@dataclass
class Grow:
    """Streams what this step computes."""

    request_id: str
    transfer_id: str
    extent: Extent
    is_first: bool


@dataclass
class CancelStream:
    request_id: str


@dataclass
class Expect:
    """Connects to prefill, and keeps its offer alive until a `Load` or an `Abort`."""

    remote: Remote


@dataclass
class Load:
    """The worker reports the request as received, whatever happens."""

    request_id: str
    remote: Remote
    extent: Extent
    traceparent: str | None


@dataclass
class Abort:
    transfer_id: str


Order = Offer | Grow | CancelStream | Expect | Load | Abort


@dataclass
class Orders(KVConnectorMetadata):
    orders: list[Order]
    is_idle: bool
    """Whether the step computes no token."""


@dataclass
class Report(KVConnectorWorkerMetadata):
    """What vLLM's own results cannot say. Each counter is by request, and counts workers."""

    ended_streams: Counter[str] = field(default_factory=Counter)
    failed_loads: Counter[str] = field(default_factory=Counter)
    quarantined: Counter[str] = field(default_factory=Counter)
    lifted: Counter[str] = field(default_factory=Counter)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def aggregate(self, other: Self) -> Self:
        return type(self)(**{name: ours + vars(other)[name] for name, ours in vars(self).items()})
