def register() -> str:
    return "plain_cpu.platform.PlainCpu"
