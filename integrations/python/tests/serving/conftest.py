import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("pair")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of the models that `tiny_models.py` makes."""
    folder, script = tmp_path_factory.mktemp("models"), Path(__file__).with_name("tiny_models.py")
    subprocess.run([sys.executable, script, os.environ["SMOLLM2"], folder], check=True)
    return folder
