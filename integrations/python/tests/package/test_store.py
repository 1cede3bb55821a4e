"""A store's lookups, events and forgetting, and a directory."""

import hashlib
import time

import kvferry
import numpy as np
import pytest
from rank import MODEL, Rank


def test_events_follow_a_store_through_removing_clearing_and_a_restart(tmp_path):
    store = kvferry.Store(4, host_bytes=1 << 20, disk=(tmp_path, 1 << 20), write_behind=0)
    rank = Rank(seed=2, store=store)
    events = rank.engine.store_events()
    assert events.wait().is_snapshot
    assert events.wait(0.06).events == []
    rank.engine.deposit("d", rank.blocks("abc", [0, 1, 2])).wait()
    assert rank.engine.remove(["c", "x"]) == 1
    found = rank.engine.lookup(list("abc"), range(12))
    assert found == kvferry.Lookup(blocks=2, usable_tokens=8, checkpoints=())
    rank.engine.clear_store()
    rank.engine.deposit("d", rank.blocks("z", [0])).wait()
    assert rank.engine.shutdown(30).store.write_behind.blocks == 1
    assert [
        (it.sequence, it.change, it.tier, it.key, it.parent) for it in events.wait().events
    ] == [
        (1, "stored", "host", b"a", None),
        (2, "stored", "host", b"b", b"a"),
        (3, "stored", "host", b"c", b"b"),
        (4, "removed", "host", b"c", b"b"),
        (5, "cleared", None, None, None),
        (6, "stored", "host", b"z", None),
        (7, "stored", "disk", b"z", None),
    ]
    with pytest.raises(kvferry.ShutdownError):
        events.wait()

    with Rank(store=store).engine as restarted:
        [_, stored] = restarted.store_events().wait().events
        assert (stored.key, stored.digest) == (b"z", hashlib.sha256(b"z").digest())


def test_a_router_and_a_target_with_no_hint_find_the_holder(directory_url):
    config = kvferry.DirectoryConfig(directory_url, tenant="t", timeout=30, holder_timeout=30)
    holder = Rank(seed=3, store=kvferry.Store(4, host_bytes=1 << 20), directory=config)
    target, router = Rank(directory=config), kvferry.Directory(config, MODEL, 4)
    with holder.engine, target.engine:
        holder.engine.deposit("d", holder.blocks("ab", [6, 7])).wait()
        deadline = time.monotonic() + 60
        while holder.engine.stats().directory_entries < 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        [found] = router.lookup(list("abc"))
        assert (found.sources, found.usable_blocks) == ([holder.engine.address], 2)
        outcome = target.engine.deliver("r", target.blocks("abc", [0, 1, 2])).wait()
        assert (outcome.committed_blocks, outcome.cause) == (2, "not_found")
        np.testing.assert_array_equal(target.cache[:, :2], holder.cache[:, 6:])

    with pytest.raises(kvferry.DirectoryError, match="/nowhere"):
        kvferry.Directory(kvferry.DirectoryConfig("unix:///nowhere"), MODEL, 4).lookup(["a"])
