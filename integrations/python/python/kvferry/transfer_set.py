"""Many transfers, whose outcomes are taken in batches."""

import itertools
from typing import Generic, TypeVar

from ._native import Notifier, Transfer
from .results import Outcome

Tag = TypeVar("Tag")


class TransferSet(Generic[Tag]):
    """Transfers with a tag each, for a scheduler that takes those that have ended once a step.

    Transfers that are still running cost nothing. Use a set from one thread at a time.
    """

    def __init__(self) -> None:
        self._notifier = Notifier()
        self._tokens = itertools.count()
        self._running: dict[int, tuple[Tag, Transfer]] = {}

    def __len__(self) -> int:
        return len(self._running)

    def add(self, tag: Tag, transfer: Transfer) -> None:
        """Adds a transfer. `tag` comes back with its outcome."""
        token = next(self._tokens)
        transfer._notify(self._notifier, token)
        self._running[token] = (tag, transfer)

    def poll(self) -> list[tuple[Tag, Outcome]]:
        """Removes and returns the transfers that have ended, in the order in which they did."""
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> list[tuple[Tag, Outcome]]:
        """As `poll`, but first waits for one to end. An empty set returns at once."""
        if not self._running:
            return []
        ended = [self._running.pop(token) for token in self._notifier.take(timeout)]
        return [(tag, transfer.wait()) for tag, transfer in ended]

    def fileno(self) -> int:
        """A descriptor for `select`, which is readable while `poll` would return an outcome."""
        return self._notifier.fileno()
