from collections.abc import Generator, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, Self, final, type_check_only

from .results import EventBatch, Health, Holder, Lookup, Outcome, Stats

VERSION: str

@type_check_only
class _CudaEvent(Protocol):
    @property
    def cuda_event(self) -> int: ...
    @property
    def device(self) -> Any: ...

@final
class Part:
    """A tensor of a component, such as K. `heads` counts the whole model's, and TP splits them."""

    def __new__(cls, name: str, heads: int, head_dim: int, dtype: object) -> Self:
        """`dtype` is a name such as `bf16`, or PyTorch's or NumPy's dtype."""

@final
class Component:
    """One kind of cached state. It keeps every token, a `window` of them, their last `chunk`, one
    row for each `tokens_per_row`, or `state_rows`.
    """

    def __new__(
        cls,
        name: str,
        layers: Sequence[int],
        parts: Sequence[Part],
        *,
        window: int | None = None,
        chunk: int | None = None,
        tokens_per_row: int | None = None,
        state_rows: int | None = None,
        packing: Literal["attention", "row", "block"] = "row",
    ) -> Self: ...
    @staticmethod
    def attention(layers: Sequence[int], kv_heads: int, head_dim: int, dtype: object) -> Component:
        """Ordinary attention: the component `attention`, with parts `k` and `v`."""
    @property
    def name(self) -> str: ...

@final
class Model:
    """The shape of a model's cache. Peers whose models or revisions differ refuse each other."""

    def __new__(
        cls, name: str, layers: int, components: Sequence[Component], *, revision: str = ""
    ) -> Self: ...
    @staticmethod
    def load(
        name_or_path: str | PathLike[str], *, kv_dtype: object = None, revision: str = ""
    ) -> Model:
        """Reads a preset, or a Hugging Face `config.json` or its folder."""
    @property
    def name(self) -> str: ...
    @property
    def layers(self) -> int: ...
    @property
    def components(self) -> list[Component]: ...
    @property
    def kv_dtype(self) -> tuple[str, str] | None:
        """For a loaded model, the dtype of K and V and where it came from."""
    @property
    def bytes_per_token(self) -> int: ...

@final
class Store:
    """An engine's block store. `disk` is a folder and its bytes, and `device` a GPU and its."""

    def __new__(
        cls,
        block_tokens: int,
        *,
        host_bytes: int = 0,
        disk: tuple[str | PathLike[str], int] | None = None,
        device: tuple[int, int] | None = None,
        layout: str = "nhd",
        write_behind: int | None = None,
    ) -> Self:
        """`write_behind` is the most bytes a second that are copied to an idle disk."""

@final
class StoreEvents:
    """Reads what enters and leaves a store. The first read, and a late one, get a snapshot."""

    def wait(self, timeout: float | None = None) -> EventBatch:
        """Waits for events. It raises `ShutdownError` once a stopped engine's last are read."""
    def rewind(self) -> None:
        """Makes the next read a snapshot."""

@final
class TlsConfig:
    """The PEM files for mutual TLS. They may be replaced while an engine runs."""

    def __new__(
        cls,
        certificate: str | PathLike[str],
        key: str | PathLike[str],
        authority: str | PathLike[str],
        *,
        peer_name: str | None = None,
    ) -> Self:
        """Any certificate from `authority` is admitted, unless it lacks the `peer_name`."""

@final
class DirectoryConfig:
    """A Valkey or Redis server. The ranks of one TP and PP group give the same `group`."""

    def __new__(
        cls,
        url: str,
        *,
        tenant: str = "",
        group: str | None = None,
        lease: float | None = None,
        timeout: float | None = None,
        holder_timeout: float | None = None,
        tls: TlsConfig | None = None,
    ) -> Self: ...

@final
class Directory:
    """A router's way to ask which groups hold a prompt's prefix. Threads may share it."""

    def __new__(cls, config: DirectoryConfig, model: Model, block_tokens: int) -> Self: ...
    def lookup(self, keys: Sequence[bytes | str]) -> list[Holder]:
        """The longest usable prefix comes first. It blocks for one round trip."""

@final
class Request:
    """A request's id with options. Without options, pass the id itself."""

    def __new__(
        cls,
        id: str,
        *,
        timeout: float | None = None,
        priority: int = 0,
        stored: bool = False,
        traceparent: str | None = None,
        tracestate: str | None = None,
    ) -> Self: ...

@final
class PlaneTensor:
    """One plane of a pool, for `numpy.from_dlpack` or `torch.from_dlpack`."""

    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class SharedBuffer:
    """Zeroed host bytes that peers on this host can map. Pass it to `from_dlpack`."""

    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Pool:
    """Slots that blocks are offered from and delivered into."""

    @property
    def block_tokens(self) -> int: ...
    @property
    def key_tokens(self) -> int:
        """The prompt's tokens that a block spans: `block_tokens` times the engine's `cp`."""
    @property
    def device(self) -> int | None: ...
    @property
    def planes(self) -> list[tuple[str, int, str]]:
        """The component, layer and part of every tensor that this rank holds."""
    def tensor(self, component: str, layer: int, part: str) -> PlaneTensor:
        """A plane's memory, as (slots, heads, tokens, head_dim). It keeps the pool alive."""

@final
class Blocks:
    """Consecutive blocks of a prompt, with a key and a slot each."""

    def __new__(
        cls,
        pool: Pool,
        keys: Sequence[bytes | str],
        slots: Sequence[int] = ...,
        *,
        tokens: range | None = None,
        key_tokens: int | None = None,
        components: dict[str, list[int] | None] | None = None,
        windows_from: int = 0,
        payload: bytes | None = None,
        after: _CudaEvent | None = None,
    ) -> Self:
        """
        tokens: which of the prompt's tokens the blocks hold; by default full blocks from 0.
        key_tokens: for a delivery, the source's block size, if it differs.
        components: slots of a component's own, or `None` to leave it out.
        windows_from: windows leave out the tokens before this one.
        payload: for an offer, up to 1 MiB that arrives with the last block.
        after: a recorded `torch.cuda.Event`, before which the slots are left alone.
        """

@final
class Transfer:
    """A running transfer, which can be awaited. Dropping the last reference cancels it."""

    def wait(self, timeout: float | None = None) -> Outcome:
        """Raises `TimeoutError` if it is still running after `timeout`, and lets it run on."""
    def done(self) -> bool: ...
    def cancel(self) -> None:
        """Ends this attempt. The outcome keeps the prefix that was confirmed."""
    def detach(self) -> None:
        """Lets it run to its end even if it is dropped."""
    def release(self) -> SlotRelease:
        """Tells when the slots are the caller's again, even after a drop or a quarantine."""
    def _notify(self, notifier: Notifier, token: int) -> None: ...
    def __await__(self) -> Generator[Any, None, Outcome]: ...

@final
class SlotRelease:
    """The moment at which a transfer's slots may be reused. It can be awaited."""

    def wait(self, timeout: float | None = None) -> None:
        """Raises `TimeoutError` if they are still in use after `timeout`."""
    def done(self) -> bool: ...
    def _notify(self, notifier: Notifier, token: int) -> None: ...
    def __await__(self) -> Generator[Any]: ...

@final
class Drain:
    """The moment at which a draining engine has stopped. It can be awaited."""

    def wait(self, timeout: float | None = None) -> None:
        """Raises `TimeoutError` if it is still draining after `timeout`."""
    def done(self) -> bool: ...
    def _notify(self, notifier: Notifier, token: int) -> None: ...
    def __await__(self) -> Generator[Any]: ...

@final
class Claim:
    """Keeps a fetch's blocks in the store until it is released or dropped."""

    def release(self) -> None: ...

@final
class OfferStream:
    """An offer whose blocks are still being computed. Dropping it before `finish` cancels it."""

    def extend(self, blocks: Blocks) -> None:
        """Names more blocks. `blocks` repeats the earlier keys and slots first."""
    def ready(self, layers: range, tokens: int, *, after: _CudaEvent | None = None) -> None:
        """Says that `layers` are written for every token before `tokens`."""
    def finish(self, *, payload: bytes | None = None, after: _CudaEvent | None = None) -> Transfer:
        """Says that everything is written. Keep the transfer, or dropping it cancels it."""
    def cancel(self) -> Transfer: ...
    def release(self) -> SlotRelease: ...

@final
class Engine:
    """One rank's end of every transfer, as source, target or both. Threads may share it."""

    def __new__(
        cls,
        model: Model,
        *,
        tp: int = 1,
        pp: int = 1,
        dp: int = 1,
        cp: int = 1,
        interleave: int = 1,
        stage_layers: Sequence[int] | None = None,
        rank: int = 0,
        listen: str | None = None,
        advertise: str | None = None,
        ports: tuple[int, int] | None = None,
        http: str | None = None,
        secret: bytes | str | None = None,
        secret_file: str | PathLike[str] | None = None,
        insecure: bool = False,
        tls: TlsConfig | None = None,
        transport: str | None = None,
        lane: str | None = None,
        checksums: bool = False,
        timeout: float | None = None,
        max_sessions: int | None = None,
        copy_threads: int | None = None,
        tcp_streams: int | None = None,
        progress: str = "thread",
        device: int | None = None,
        gpu_sms: int | None = None,
        copy_engines: bool = False,
        net_devices: str | None = None,
        cpus: Sequence[int] = ...,
        store: Store | None = None,
        directory: DirectoryConfig | None = None,
        time_output: str | PathLike[str] | None = None,
        capture: str | PathLike[str] | None = None,
    ) -> Self:
        """Starts the engine's thread, and listens for peers, by default on loopback.

        ports: the first and the last of those that the engine may pick.
        http: the `ip:port` at which to serve `/metrics`, `/livez` and `/readyz`.
        """
    @property
    def address(self) -> str:
        """Where peers reach it, as `ip:port`. Targets name this in their hints."""
    @property
    def advertised(self) -> str:
        """The same, but with the host's name if one is advertised."""
    @property
    def http_address(self) -> str | None: ...
    @property
    def incarnation(self) -> int: ...
    @property
    def layers(self) -> range:
        """The model's layers that this rank holds."""
    @property
    def ucx_version(self) -> str | None: ...
    @property
    def fallback(self) -> str | None:
        """Why the engine uses the built-in TCP transport, if it fell back to it."""
    def poll_once(self) -> bool:
        """Does the engine's work that is due now, on this thread, and says if there was any."""
    def stats(self) -> Stats: ...
    def health(self) -> Health: ...
    def allocate(
        self,
        slots: int,
        block_tokens: int,
        *,
        layout: str = "nhd",
        device: int | None = None,
        component_slots: dict[str, int] | None = None,
    ) -> Pool:
        """Allocates a zeroed pool, which is the fastest memory for a target."""
    def allocate_shared(self, nbytes: int) -> SharedBuffer:
        """Memory for the caller's own tensors. A pool of those is as fast as an allocated one."""
    def register(
        self,
        tensors: dict[tuple[str, int, str], Any],
        *,
        block_tokens: int | None = None,
        shared_slots: bool = False,
    ) -> Pool:
        """Makes a pool of the caller's tensors, one for each component, layer and part.

        Each is a view with the axes (slots, heads, tokens, head_dim), in any memory order, and is
        kept alive. Do not write to a slot while it is offered, or touch one that is being
        delivered into or is quarantined. Never resize a tensor's storage.
        """
    def offer(self, request: Request | str, blocks: Blocks) -> Transfer:
        """Pins `blocks` for the targets that ask for `request`, before or after this call."""
    def stream(self, request: Request | str, blocks: Blocks) -> OfferStream:
        """Offers blocks that prefill has yet to write."""
    def hint(self, request_id: str, sources: Sequence[str]) -> None:
        """Names the source group's ranks as `host:port`, in order, for that id's next delivery."""
    def drop_hint(self, request_id: str) -> None: ...
    def deliver(self, request: Request | str, blocks: Blocks) -> Transfer:
        """Fills the slots of `blocks`, from the store and from the hinted or listed sources."""
    def abort(self, request_id: str) -> None:
        """Ends a request for good, at both ends."""
    def renew(self, request_id: str) -> None:
        """Restarts the timeout of a request's offers, from either end."""
    def deposit(self, request: Request | str, blocks: Blocks) -> Transfer:
        """Copies `blocks` into the store. Windows and state become the last token's checkpoint."""
    def query(self, keys: Sequence[bytes | str]) -> list[str | None]:
        """The fastest tier that holds each key."""
    def lookup(self, keys: Sequence[bytes | str], tokens: range) -> Lookup:
        """How much of `tokens` the store could deliver now."""
    def clear_store(self) -> None:
        """Forgets every block, those on their way in included, even after a crash."""
    def remove(self, keys: Sequence[bytes | str]) -> int:
        """Forgets these blocks and their checkpoints, and returns how many were stored."""
    def store_events(self) -> StoreEvents: ...
    def fetch(
        self, request: Request | str, keys: Sequence[bytes | str], tokens: range
    ) -> tuple[Transfer, Claim]:
        """Brings blocks into the store's memory, from its disk or else the hinted sources."""
    def silent_sources(self) -> list[tuple[str, int]]:
        """The address and incarnation of each unreachable source that has slots in quarantine."""
    def confirm_dead(self, incarnation: int) -> None:
        """Lifts a source's quarantines. Its process must have ended, or it can still write."""
    def drain(self, timeout: float) -> Drain:
        """Begins a shutdown in the background, and tells peers. `stats` goes on working."""
    def draining_sources(self) -> list[str]:
        """The hinted sources that have said that they are draining. Send new requests to others."""
    def shutdown(self, drain: float = 0.0) -> Stats | None:
        """Lets transfers run, and then the store write its memory to its disk, for `drain` seconds.

        The first call returns the totals.
        """
    def __enter__(self) -> Self: ...
    def __exit__(self, *_details: object) -> None: ...

@final
class Notifier:
    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def take(self, timeout: float | None) -> list[int]: ...

def shut_down_all() -> None: ...
