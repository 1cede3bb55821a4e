"""What the scheduler's connector and the workers' connectors say to each other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from .model_spec import ModelSpec

BlockTables = Sequence[Sequence[int]]
"""A request's block ids in each of vLLM's cache groups."""


class Change(NamedTuple):
    """An event of one pipeline stage's store. `reset` answers a `ClearStore`."""

    stage: int
    kind: Literal["stored", "removed", "cleared", "reset"]
    tier: str = ""
    key: bytes = b""
    parent: bytes | None = None
    is_checkpoint: bool = False


@dataclass
class WorkerStore:
    listed_address: str
    """The directory lists an IP address, even where a name is advertised."""
    model: ModelSpec
    block_tokens: int
    has_state: bool
    held: list[Change]
    """What its disk held when it started."""


@dataclass
class WorkerAddress(KVConnectorHandshakeMetadata):
    address: str
    block_tokens: int
    """In rows, which are whole pages where the order within those is unknown."""
    store: WorkerStore | None = None


@dataclass
class Remote:
    """Where decode finds a request's cache."""

    transfer_id: str
    sources: list[str]
    block_tokens: int


@dataclass
class Extent:
    """Some tokens of a prompt, and the blocks in which they lie on this server."""

    keys: bytes | list[bytes]
    """The store's keys for these tokens, or the digest from which those of an offer are made."""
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
    remote: Remote | None
    """With `None`, the load is from the store and the directory's holders."""
    extent: Extent
    traceparent: str | None
    tracestate: str | None

    @property
    def transfer_id(self) -> str:
        return self.remote.transfer_id if self.remote else restore_id(self.request_id)


def restore_id(request_id: str) -> str:
    """A client may choose a request's id, of any length, and vLLM makes its end unique."""
    return f"restore {request_id[-200:]}"


@dataclass
class Abort:
    transfer_id: str


@dataclass
class Save:
    """Stores a prefix once this step has computed it. A state's table has only its block."""

    name: str
    extent: Extent


@dataclass
class ClearStore:
    pass


Order = Offer | Grow | CancelStream | Expect | Load | Abort | Save | ClearStore


@dataclass
class Orders(KVConnectorMetadata):
    orders: list[Order]
    is_idle: bool
    """Whether the step computes no token."""


@dataclass
class Report(KVConnectorWorkerMetadata):
    """What vLLM's own results cannot say. Each counter counts workers, by request or save."""

    ended_streams: Counter[str] = field(default_factory=Counter)
    failed_loads: Counter[str] = field(default_factory=Counter)
    quarantined: Counter[str] = field(default_factory=Counter)
    lifted: Counter[str] = field(default_factory=Counter)
    ended_saves: Counter[str] = field(default_factory=Counter)
    changes: list[Change] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def aggregate(self, other: Self) -> Self:
        return type(self)(**{name: ours + vars(other)[name] for name, ours in vars(self).items()})
