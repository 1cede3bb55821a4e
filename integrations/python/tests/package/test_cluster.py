"""Names, ports, credentials, health and draining."""

import asyncio
import urllib.request

import kvferry
import numpy as np
import pytest
from rank import Rank


def test_a_named_and_encrypted_source_is_scraped_and_drained(tls, tmp_path):
    (tmp_path / "secret").write_text("the secret of this year\nthe secret of last year\n")
    shared = {"tls": kvferry.TlsConfig(**tls), "transport": "tcp"}
    source = Rank(
        seed=1,
        advertise="localhost",
        ports=(23_000, 23_099),
        http="127.0.0.1:0",
        secret_file=tmp_path / "secret",
        **shared,
    )
    target, plain = Rank(secret="the secret of last year", **shared), Rank(transport="tcp")
    with source.engine, target.engine, plain.engine:
        name, port = source.engine.advertised.split(":")
        assert name == "localhost" and 23_000 <= int(port) <= 23_099
        assert "uses TLS" in plain.ask(source, "r", "a", [0]).wait().reason
        assert plain.engine.stats().refused_handshakes["tls"] == 1

        offer = source.engine.offer("r", source.blocks("ab", [5, 2]))
        drain = source.engine.drain(60)
        assert source.engine.health() == kvferry.Health(live=True, ready=False, state="draining")
        assert target.ask(source, "other", "c", [7]).wait().cause == "shutdown"
        assert target.engine.draining_sources() == [source.engine.address]
        with pytest.raises(TimeoutError):
            drain.wait(0)

        target.engine.hint("r", [source.engine.advertised])
        outcome = target.engine.deliver("r", target.blocks("ab", [0, 1])).wait()
        assert (outcome.status, outcome.transmissions[0].route) == ("success", "tls")
        np.testing.assert_array_equal(target.cache[:, :2], source.cache[:, [5, 2]])

        async def drained():
            await drain

        asyncio.run(drained())
        assert source.engine.stats().source_write.bytes == offer.wait().bytes
        with urllib.request.urlopen(f"http://{source.engine.http_address}/metrics") as page:
            assert 'kvferry_engine_ready{kvferry_rank="0"} 0' in page.read().decode()


def test_a_source_that_is_no_address_is_refused(target):
    with pytest.raises(kvferry.ConfigError, match="not a host and a port"):
        target.engine.hint("r", ["http://prefill:7000"])
