"""Awaits transfers under asyncio, through one descriptor for each event loop."""

import asyncio
import itertools
import weakref

from ._native import Drain, Notifier, SlotRelease, Transfer
from .results import Outcome


class _Waiters:
    def __init__(self) -> None:
        self.notifier = Notifier()
        self.tokens = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}

    def wake(self) -> None:
        for token in self.notifier.take(0):
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_WAITERS: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters]
_WAITERS = weakref.WeakKeyDictionary()


async def until_done(subject: Transfer | SlotRelease | Drain) -> None:
    loop = asyncio.get_running_loop()
    waiters = _WAITERS.get(loop)
    if waiters is None:
        waiters = _WAITERS[loop] = _Waiters()
        loop.add_reader(waiters.notifier.fileno(), waiters.wake)
    token, future = next(waiters.tokens), loop.create_future()
    subject._notify(waiters.notifier, token)
    waiters.futures[token] = future
    try:
        await future
    finally:
        del waiters.futures[token]


async def outcome_of(transfer: Transfer) -> Outcome:
    await until_done(transfer)
    return transfer.wait()
