"""This process's resident memory, in bytes, on Linux. It imports nothing, so that it adds none."""


def now() -> int:
    return _status("VmRSS")


def peak() -> int:
    return _status("VmHWM")


def _status(field: str) -> int:
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith(field))
