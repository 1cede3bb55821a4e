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
    checkpoint_blocks: int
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
    write_behind: Traffic
    checkpoint_deposit: Traffic
    checkpoint_delivery: Traffic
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
    directory_entries: int
    directory_failures: int
    oldest_quarantine: float
    """In seconds."""
    lost_peers: int
    failed_dials: int
    refused_handshakes: dict[str, int]
    fallbacks: dict[str, int]
    credential_reloads: int
    credentials_are_stale: bool


@dataclass(frozen=True, kw_only=True)
class Health:
    """What an orchestrator's probes ask of an engine."""

    live: bool
    """False if its loop has stalled for a second, or has failed."""
    ready: bool
    state: str
    """`running`, `stalled`, `draining`, `drained` or `failed`."""


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """How much of a prompt a store can deliver."""

    blocks: int
    usable_tokens: int
    """With windows or recurrent state, these end with the last of the `checkpoints`."""
    checkpoints: tuple[int, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class StoreEvent:
    """A block, or the checkpoint at its end, has entered or left a tier, or all are gone."""

    sequence: int
    change: Literal["stored", "removed", "cleared"]
    tier: str | None
    key: builtins.bytes | None
    """A block from a disk tier of format 1 has none until a request names it."""
    digest: builtins.bytes | None
    parent: builtins.bytes | None
    tokens: int | None
    checkpoint: int | None
    """For a checkpoint, the length of its prompt."""


@dataclass(frozen=True, kw_only=True)
class EventBatch:
    """What one read found. A snapshot is a `cleared`, and then all that the store holds."""

    events: list[StoreEvent]
    is_snapshot: bool


@dataclass(frozen=True, kw_only=True)
class Holder:
    """A group of ranks that has said that it holds a prefix. `sources` is a hint for it."""

    group: str
    sources: list[str]
    blocks: int
    usable_blocks: int
