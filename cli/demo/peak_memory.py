import ctypes
import re
import sys
from pathlib import Path


def peak_memory() -> int:
    """The most RAM that this process has had at once, in bytes, mapped files included."""
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS; its second word is the peak working set
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return int(counters[1])
    if sys.platform == "linux":  # getrusage would also count the parent's peak
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
