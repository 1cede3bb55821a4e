"""The scheduler's copy of what one worker's store holds, by that worker's events."""

from collections.abc import Iterator

from .orders import Change

_TIERS = ("host", "disk")


class Mirror:
    def __init__(self, has_state: bool) -> None:
        self._has_state = has_state
        # A key is listed once for each tier that has its block, or its checkpoint.
        self._blocks: dict[str, set[bytes]] = {tier: set() for tier in _TIERS}
        self._checkpoints: dict[str, set[bytes]] = {tier: set() for tier in _TIERS}

    def apply(self, change: Change) -> None:
        held = self._checkpoints if change.is_checkpoint else self._blocks
        if change.kind == "stored":
            held[change.tier].add(change.key)
        elif change.kind == "removed":
            held[change.tier].discard(change.key)
        else:
            for keys in (*self._blocks.values(), *self._checkpoints.values()):
                keys.clear()

    def blocks(self) -> Iterator[tuple[str, set[bytes]]]:
        return iter(self._blocks.items())

    def tier_of(self, key: bytes) -> str | None:
        return next((tier for tier, keys in self._blocks.items() if key in keys), None)

    def prefix_of(self, keys: list[bytes]) -> int:
        host, disk = self._blocks.values()
        missing = (at for at, key in enumerate(keys) if key not in host and key not in disk)
        return next(missing, len(keys))

    def can_end_at(self, key: bytes) -> bool:
        return not self._has_state or any(key in keys for keys in self._checkpoints.values())
