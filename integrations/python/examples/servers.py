"""Starts `vllm serve` and `vllm-router` on loopback, for the demo, the tests and the benchmark."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

KVFERRY = {"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm"}
PATIENCE_SECONDS = 600


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def until(holds: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)


class Server:
    """An HTTP server in a process group of its own. It starts at once, and takes a while."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        self._command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        self._environment = {**os.environ, **(variables or {})}
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._output.close()

    def start(self) -> None:
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def signal(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.wait()

    def log(self) -> str:
        return os.pread(self._output.fileno(), 1 << 26, 0).decode(errors="replace")

    def is_up(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self._command[0]} has exited:\n{self.log()[-8000:]}")
        try:
            return bool(self.http.get("/health").is_success)
        except httpx.TransportError:
            return False

    def wait(self) -> Self:
        until(self.is_up, f"{self._command[0]} to start", PATIENCE_SECONDS)
        return self

    def post(self, path: str, body: object) -> Any:
        reply = self.http.post(path, json=body)
        if reply.is_error:
            raise RuntimeError(f"{path} gave {reply.status_code}: {reply.text}")
        return reply.json() if reply.content else None

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        wanted = (it for it in samples if it.name == name and labels.items() <= it.labels.items())
        return float(sum(sample.value for sample in wanted))


def vllm(
    model: str,
    transfer: Mapping[str, object],
    flags: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> Server:
    """`transfer` is the `--kv-transfer-config`. The other flags suit a small model on a CPU."""
    defaults = "--dtype float32 --enforce-eager --block-size 32 --max-model-len 2048"
    command = ["vllm", "serve", model, "--served-model-name", "model", *defaults.split()]
    command += ["--kv-cache-memory-bytes", str(512 << 20), "--disable-uvicorn-access-log", *flags]
    return Server([*command, "--kv-transfer-config", json.dumps(transfer)], variables)


def router(prefill: Server, decode: Server) -> Server:
    """It does not retry, since that would hide a failed transfer."""
    command = ["vllm-router", "--vllm-pd-disaggregation", "--disable-retries"]
    command += ["--prefill", prefill.url, "--decode", decode.url]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    return Server(command)
