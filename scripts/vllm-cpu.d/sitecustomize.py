"""Loads libnixl at interpreter start: loaded after conda-forge's PyTorch, it crashes."""

import ctypes
import os
import pathlib

# A test sets this, to show that kvferry also works without NIXL's own UCX in the process.
if not os.environ.get("WITHOUT_NIXL"):
    ctypes.CDLL(f"{pathlib.Path(__file__).parent}/.nixl_cu12.mesonpy.libs/libnixl.so")
