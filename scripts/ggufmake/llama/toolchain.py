"""The compilers that build llama.cpp, and the machine that they build it for."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ggufmake.errors import UserError

COMPILERS = {"CC": "cc", "CXX": "c++"}
# cmake takes its first flags from these.
FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDACXX", "CUDAFLAGS")


def compiler(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, "")) or [COMPILERS[variable]]


def _missing() -> list[str]:
    return [program for program, *_ in map(compiler, COMPILERS) if not shutil.which(program)]


def require() -> None:
    if missing := _missing():
        raise UserError(
            f"llama.cpp needs a C and a C++ compiler, and {missing[0]} was not found.",
            "Install them: `sudo apt install build-essential` on Debian or Ubuntu, "
            "`sudo dnf install gcc gcc-c++` on Fedora, `xcode-select --install` on macOS.",
        )


def identity() -> list[str] | None:
    """The compilers' commands, versions and flags. None on a machine that has no compiler."""
    if _missing():
        return None
    commands = [compiler(variable) for variable in COMPILERS]
    runs = (subprocess.run([*command, "--version"], capture_output=True) for command in commands)
    versions = [run.stdout.partition(b"\n")[0].decode(errors="replace") for run in runs]
    return [*map(shlex.join, commands), *versions, *(os.environ.get(name, "") for name in FLAG_VARIABLES)]


def machine() -> list[str]:
    """The instructions that a native build may use, and the C library that it needs."""
    if sys.platform == "darwin":
        return [subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)]
    features = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [platform.machine(), features[1] if features else "", *platform.libc_ver()]
