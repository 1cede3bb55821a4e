"""Offers, streams, deliveries, the store and stats."""

import asyncio
import select

import kvferry
import numpy as np
import pytest
from rank import MODEL, Rank


def test_a_delivery_commits_the_prefix_that_the_source_has(source, target):
    offer = source.engine.offer("r", source.blocks("ab", [5, 2]))
    outcome = target.ask(source, "r", "abc", [0, 1, 2]).wait()
    assert (outcome.status, outcome.cause, outcome.usable_tokens) == ("partial", "not_found", 8)
    assert "lacks a key" in outcome.reason
    assert outcome.transmissions[0].peer == source.engine.address
    assert sum(outcome.phases.values()) == pytest.approx(outcome.seconds)
    np.testing.assert_array_equal(target.cache[:, :2], source.cache[:, [5, 2]])
    assert not target.cache[:, 2:].any()
    assert offer.wait().bytes == outcome.bytes == target.cache[:, :2].nbytes
    assert target.engine.stats().remote_deliver.bytes == outcome.bytes
    assert source.engine.shutdown().source_write.blocks == 2


def test_a_stream_sends_what_is_ready_and_its_payload(source, target):
    stream = source.engine.stream("r", source.blocks("a", [3]))
    delivery = target.ask(source, "r", "ab", [0, 1], tokens=range(7))
    stream.ready(range(2), 4)
    while not target.cache[-1, 0].all():
        assert not delivery.done()
    stream.extend(source.blocks("ab", [3, 4], tokens=range(7)))
    offer = stream.finish(payload=b"token")
    assert (delivery.wait().payload, offer.wait().status) == (b"token", "success")
    np.testing.assert_array_equal(target.cache[:, 1, :, :3], source.cache[:, 4, :, :3])
    with pytest.raises(kvferry.BlocksError, match="finished"):
        stream.finish()


def test_the_store_gives_back_what_was_deposited_also_after_a_restart(tmp_path):
    store = kvferry.Store(4, disk=(tmp_path, 1 << 20))
    first = Rank(seed=2, store=store)
    assert first.engine.deposit("d", first.blocks("ab", [6, 7])).wait().status == "success"
    first.engine.shutdown()

    second = Rank(store=kvferry.Store(4, host_bytes=1 << 20, disk=(tmp_path, 1 << 20)))
    assert second.engine.query(["a", b"b", "c"]) == ["disk", "disk", None]
    fetch, claim = second.engine.fetch("f", ["a", "b"], range(8))
    assert fetch.wait().committed_blocks == 2
    assert second.engine.query(["a"]) == ["host"]
    claim.release()
    assert second.engine.deliver("r", second.blocks("ab", [0, 1])).wait().usable_tokens == 8
    np.testing.assert_array_equal(second.cache[:, :2], first.cache[:, 6:])
    assert second.engine.stats().store.tiers["host"].blocks == 2


def test_ending_a_transfer_in_any_way_gives_its_slots_back(source, target):
    dropped = source.engine.offer("dropped", source.blocks("a", [0])).release()
    dropped.wait(30)
    cancelled = source.engine.offer("cancelled", source.blocks("a", [0]))
    cancelled.cancel()
    assert cancelled.wait().cause == "cancelled"
    late = source.engine.offer(kvferry.Request("late", timeout=0.01), source.blocks("a", [0]))
    assert late.wait().cause == "deadline"
    aborted = source.engine.offer("aborted", source.blocks("a", [0]))
    target.engine.hint("aborted", [source.engine.address])
    target.engine.abort("aborted")
    assert aborted.wait().cause == "aborted"
    assert source.engine.stats().pinned_slots == 0

    source.engine.offer("detached", source.blocks("a", [0])).detach()
    assert target.ask(source, "detached", "a", [0]).wait().status == "success"


def test_many_transfers_are_awaited_at_once_and_a_timeout_cancels_none(source, target):
    async def main():
        deliveries = [target.ask(source, str(slot), "a", [slot]) for slot in range(8)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(deliveries[0], 0.01)
        waiting = asyncio.gather(*deliveries)
        offers = [source.engine.offer(str(slot), source.blocks("a", [slot])) for slot in range(8)]
        outcomes = await waiting
        await asyncio.gather(*(offer.release() for offer in offers))
        return outcomes + [await deliveries[0]]

    for _ in range(2):
        target.cache[:] = 0
        assert {outcome.status for outcome in asyncio.run(main())} == {"success"}
        np.testing.assert_array_equal(target.cache, source.cache)


def test_a_set_returns_each_outcome_once_and_is_readable_meanwhile(source):
    transfers = kvferry.TransferSet()
    offers = [source.engine.offer(name, source.blocks("a", [0])) for name in "xy"]
    for tag, offer in enumerate(offers):
        transfers.add(tag, offer)
    assert (transfers.poll(), select.select([transfers], [], [], 0)[0]) == ([], [])
    offers[1].cancel()
    assert select.select([transfers], [], [], 30)[0]
    assert [(tag, outcome.request_id) for tag, outcome in transfers.poll()] == [(1, "y")]
    assert (len(transfers), select.select([transfers], [], [], 0)[0]) == (1, [])
    offers[0].cancel()
    assert [tag for tag, _ in transfers.wait()] == [0]
    assert transfers.wait() == []


def test_a_dtype_is_named_in_any_of_the_usual_ways():
    for dtype in ("fp16", np.float16, np.dtype("float16")):
        component = kvferry.Component.attention([0], 1, 8, dtype)
        assert kvferry.Model("test", 1, [component]).bytes_per_token == 32


def test_each_refusal_has_its_type(source, target):
    engine, blocks = source.engine, source.blocks
    held = engine.offer("held", blocks("a", [0]))
    engine.hint("r", [target.engine.address])
    refusals = [
        (kvferry.ModelError, lambda: kvferry.Model.load("no-such-model")),
        (kvferry.ModelError, lambda: kvferry.Engine(MODEL, tp=3)),
        (kvferry.ConfigError, lambda: kvferry.Engine(MODEL, listen="0.0.0.0:0")),
        (kvferry.ConfigError, lambda: kvferry.Engine(MODEL, lane="fast")),
        (kvferry.ConfigError, lambda: engine.hint("r", ["localhost"])),
        (kvferry.ConfigError, lambda: held.wait(float("nan"))),
        (kvferry.ResourceError, lambda: kvferry.Engine(MODEL, listen=engine.address)),
        (kvferry.PoolError, lambda: engine.allocate(0, 16)),
        (kvferry.BlocksError, lambda: engine.offer("r", blocks("ab", [1, 1]))),
        (kvferry.BlocksError, lambda: blocks("a", [0], tokens=range(-1, 3))),
        (kvferry.SlotBusyError, lambda: engine.deliver("r", blocks("a", [0]))),
        (kvferry.NoHintError, lambda: engine.deliver("other", blocks("a", [1]))),
        (kvferry.LimitError, lambda: engine.abort("x" * 2000)),
        (TimeoutError, lambda: held.wait(0)),
    ]
    for kind, call in refusals:
        with pytest.raises(kind):
            call()
    engine.shutdown()
    assert held.wait().cause == "shutdown"
    with pytest.raises(kvferry.ShutdownError):
        engine.stats()


@pytest.mark.parametrize("settings", [{"lane": "read"}, {"transport": "tcp", "tcp_streams": 1}])
def test_one_loop_drives_both_engines(settings):
    source, target = (Rank(seed, progress="caller", **settings) for seed in (1, None))
    with source.engine, target.engine:
        offer = source.engine.offer("r", source.blocks("ab", [0, 1]))
        delivery = target.ask(source, "r", "ab", [0, 1])
        while not (offer.done() and delivery.done()):
            source.engine.poll_once()
            target.engine.poll_once()
        assert delivery.wait().transmissions[0].lane == settings.get("lane", "packed")
    np.testing.assert_array_equal(target.cache[:, :2], source.cache[:, :2])
