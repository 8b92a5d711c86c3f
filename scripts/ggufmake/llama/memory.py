"""What llama.cpp allocates beside the weights, by its own account."""

import re
from dataclasses import dataclass
from pathlib import Path

from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model, transcript

CACHE = re.compile(r"^\w+: size = +([\d.]+) MiB", re.MULTILINE)
BUFFER = re.compile(r"(\S+) +(compute|output) buffer size = +([\d.]+) MiB")
MIB = 1 << 20


@dataclass(frozen=True)
class Overhead:
    """The bytes that a context takes. They are the same for every type of a model."""

    context: int
    cache: int
    buffers: int

    def total(self, file_size: int) -> int:
        return file_size + self.cache + self.buffers


class _Simulation(Model):
    def overhead(self, context: int) -> Overhead | None:
        context = min(context, self.context_length or context)
        # llama.cpp's tools keep only the window of a sliding-window layer, though the library's default keeps it all.
        with transcript() as lines, self._context(context, min(context, 2048), swa_full=False):
            log = "".join(lines)
        buffers = {(device, kind): float(size) for device, kind, size in BUFFER.findall(log)}  # the last plan counts
        if not buffers:
            return None
        return Overhead(context, round(MIB * sum(map(float, CACHE.findall(log)))), round(MIB * sum(buffers.values())))


def overhead(build: Build, gguf: Path, context: int) -> Overhead:
    """For one conversation of this length, or of the model's own limit if that is lower. Nothing is allocated."""
    with _Simulation(build, gguf, simulated=True) as model:
        if found := model.overhead(context):
            return found
    raise build.tree.unfamiliar("it does not log its buffers in the usual form")
