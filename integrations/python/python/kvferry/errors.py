"""Why a call was refused. A transfer that fails once accepted has an `Outcome.cause` instead."""


class KvferryError(Exception):
    """A refused call, which has moved nothing and holds nothing."""


class ModelError(KvferryError, ValueError):
    """The model cannot be described, or cannot be split among these ranks."""


class ConfigError(KvferryError, ValueError):
    """A setting, an address or an environment variable is unusable."""


class PoolError(KvferryError, ValueError):
    """A pool's sizes or tensors are unusable, or the rank does not hold what was named."""


class BlocksError(KvferryError, ValueError):
    """A request's keys, slots and tokens do not fit each other or the pool."""


class SlotBusyError(KvferryError):
    """Another transfer is using one of the slots."""


class LimitError(KvferryError):
    """Something is larger, or there is more of it, than the engine takes."""


class NoHintError(KvferryError):
    """A delivery's sources are unknown."""


class CudaError(KvferryError):
    """A GPU, its memory or an event cannot be used."""


class ResourceError(KvferryError):
    """The system refused memory, a port, a folder, a thread or UCX."""


class DirectoryError(KvferryError):
    """The directory's server cannot be reached, or has refused."""


class ShutdownError(KvferryError):
    """The engine has shut down."""


class ForkError(KvferryError):
    """The process was forked after an engine had started."""
