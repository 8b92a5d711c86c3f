"""Whether a llama.cpp is built for a GPU."""

import platform
import re
import sys
from collections.abc import Iterable

SWITCH = re.compile(r"-DGGML_(CUDA|HIP|METAL|MUSA|SYCL|VULKAN|CANN|OPENCL|WEBGPU)(?::\w+)?=(.*)")
# How cmake spells false.
OFF = ("", "0", "OFF", "NO", "FALSE", "N", "IGNORE")


def default_option() -> str:
    """Metal is on for Apple silicon. llama.cpp's own default would turn it on for an Intel Mac too."""
    return f"-DGGML_METAL={'ON' if (sys.platform, platform.machine()) == ('darwin', 'arm64') else 'OFF'}"


def is_used(cmake_options: Iterable[str]) -> bool:
    """Of two options for one backend, the last wins."""
    switches = {found[1]: found[2] for found in map(SWITCH.fullmatch, (default_option(), *cmake_options)) if found}
    return any(value.upper() not in OFF for value in switches.values())
