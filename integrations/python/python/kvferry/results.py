"""What transfers and engines report. Later releases may add fields."""

import builtins
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Transmission:
    """A transfer's dealings with one peer."""

    peer: str
    peer_rank: int
    transport: str
    route: str
    lane: str
    blocks: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a transfer ended. Its slots are the caller's again, unless it is `quarantined`."""

    request_id: str
    status: Literal["success", "partial", "failed"]
    cause: str | None
    """Why not everything arrived, as a name such as `not_found`, `peer_lost` or `aborted`."""
    reason: str | None
    """The cause in words, with its remedy."""
    requested_blocks: int
    committed_blocks: int
    """The length of the prefix that is complete. Later slots hold unspecified bytes."""
    usable_tokens: int
    """The delivered tokens that need not be computed again. It is 0 if state is missing."""
    payload: builtins.bytes
    bytes: int
    quarantined: bool
    """A source may still write to the uncommitted slots, until `Transfer.release()` is done."""
    seconds: float
    moving_seconds: float
    phases: Mapping[str, float]
    """The seconds of each phase that was finished."""
    transmissions: tuple[Transmission, ...]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Blocks and bytes, with the time in which they moved."""

    blocks: int
    bytes: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class TierStats:
    """What one tier of a store holds and has done."""

    capacity_blocks: int
    blocks: int
    hits: int
    evictions: int
    lost: int
    read: Traffic
    written: Traffic


@dataclass(frozen=True, kw_only=True)
class StoreStats:
    """What a store has done. `tiers` has those of `device`, `host` and `disk` that exist."""

    misses: int
    deposit: Traffic
    delivery: Traffic
    promotion: Traffic
    demotion: Traffic
    tiers: Mapping[str, TierStats]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """An engine's totals since it started, and what it holds now."""

    source_write: Traffic
    remote_deliver: Traffic
    remote_fetch: Traffic
    discarded_bytes: int
    store: StoreStats
    sessions: int
    unused_hints: int
    pinned_slots: int
    waiting_requests: int
    peers: int
    quarantined_slots: int
    dropped_telemetry: int
    stalls: int
