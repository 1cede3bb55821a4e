"""The connector's settings for a cluster."""

import ipaddress
import re
import urllib.request

import pytest
from kvferry import ConfigError
from kvferry.vllm.settings import Settings
from pair import prompt, serve


def test_names_are_allowed_only_by_names():
    settings = Settings.read({"allowed_hosts": ["*.Prefill.svc", "10.0.0.0/24", "fd00::/8"]})
    allowed = ["p-0.prefill.svc", *map(ipaddress.ip_address, ["10.0.0.9", "fd00::1"])]
    assert all(map(settings.allows, allowed))
    assert not any(map(settings.allows, ["prefill.svc.other", ipaddress.ip_address("10.0.1.9")]))
    assert not Settings.read({}).allows("localhost")
    with pytest.raises(ConfigError, match="allowed_hosts"):
        Settings.read({"allowed_hosts": ["10.0.0.5/24"]})


@pytest.mark.long
def test_a_load_goes_by_name_over_tls(tiny, tls, tmp_path):
    (tmp_path / "secret").write_text("the secret of this year")
    settings = {"advertise": "localhost", "ports": [23_100, 23_199], "http_port": 0, "tls": tls}
    with serve(tiny / "llama", secret_file=str(tmp_path / "secret"), **settings) as pair:
        pair.check(prompt(100))
        assert re.fullmatch(r"localhost:231\d\d", pair.streamed()["kvferry_sources"][0])
        address = re.search(r"kvferry serves its metrics on (\S+)", pair.decode.log())[1]
        with urllib.request.urlopen(f"http://{address}/readyz") as page:
            assert page.read() == b"running\n"
