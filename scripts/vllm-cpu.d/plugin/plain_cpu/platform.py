from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpu(CpuPlatform):
    """A CPU of no known family: on x86 vLLM insists on a Triton build that PyPI lacks."""

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        import vllm._C  # noqa: F401
