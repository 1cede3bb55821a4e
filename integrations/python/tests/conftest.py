import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def directory_url(tmp_path_factory):
    """A real Valkey or Redis server, which `scripts/test-python` installs and names."""
    folder = tmp_path_factory.mktemp("directory")
    command = [os.environ["KVFERRY_TEST_DIRECTORY"], "--port", "0", "--unixsocket", "socket"]
    with subprocess.Popen([*command, "--save", ""], cwd=folder, stdout=subprocess.PIPE) as server:
        assert any(b"ready to accept" in line.lower() for line in server.stdout)
        yield f"unix://{folder}/socket"
        server.kill()


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """The settings of a certificate that both ends may use."""
    folder = tmp_path_factory.mktemp("certificates")
    subprocess.run([Path(__file__).parents[3] / "tests/certificates", folder], check=True)
    names = {"certificate": "old.pem", "key": "old.key", "authority": "old-authority.pem"}
    return {name: str(folder / it) for name, it in names.items()} | {"peer_name": "kvferry.test"}
