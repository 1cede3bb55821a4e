"""Moves an LLM's KV cache from the ranks that ran prefill to the ranks that will decode.

Each rank starts an `Engine` and gives it a `Pool` of memory. A source offers a request's `Blocks`.
A target hints where they live, and has them delivered into its own slots. Both get a `Transfer`,
whose `Outcome` says exactly which prefix arrived. Warnings go to the logger `kvferry`.
"""

import atexit

from . import _native
from ._native import (
    Blocks,
    Claim,
    Component,
    Directory,
    DirectoryConfig,
    Drain,
    Engine,
    Model,
    OfferStream,
    Part,
    PlaneTensor,
    Pool,
    Request,
    SharedBuffer,
    SlotRelease,
    Store,
    StoreEvents,
    TlsConfig,
    Transfer,
)
from .errors import (
    BlocksError,
    ConfigError,
    CudaError,
    DirectoryError,
    ForkError,
    KvferryError,
    LimitError,
    ModelError,
    NoHintError,
    PoolError,
    ResourceError,
    ShutdownError,
    SlotBusyError,
)
from .results import (
    EventBatch,
    Health,
    Holder,
    Lookup,
    Outcome,
    Stats,
    StoreEvent,
    StoreStats,
    TierStats,
    Traffic,
    Transmission,
)
from .transfer_set import TransferSet

__all__ = [
    "Blocks",
    "BlocksError",
    "Claim",
    "Component",
    "ConfigError",
    "CudaError",
    "Directory",
    "DirectoryConfig",
    "DirectoryError",
    "Drain",
    "Engine",
    "EventBatch",
    "ForkError",
    "Health",
    "Holder",
    "KvferryError",
    "LimitError",
    "Lookup",
    "Model",
    "ModelError",
    "NoHintError",
    "OfferStream",
    "Outcome",
    "Part",
    "PlaneTensor",
    "Pool",
    "PoolError",
    "Request",
    "ResourceError",
    "SharedBuffer",
    "ShutdownError",
    "SlotBusyError",
    "SlotRelease",
    "Stats",
    "Store",
    "StoreEvent",
    "StoreEvents",
    "StoreStats",
    "TierStats",
    "TlsConfig",
    "Traffic",
    "Transfer",
    "TransferSet",
    "Transmission",
]
__version__ = _native.VERSION

atexit.register(_native.shut_down_all)
