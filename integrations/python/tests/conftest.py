import os
import subprocess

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
