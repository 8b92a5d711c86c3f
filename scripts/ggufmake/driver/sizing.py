"""What a job asks a scheduler for, from the size of its model."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufmake import paths
from ggufmake.driver.snakemake_internals import Workflow
from ggufmake.errors import UserError
from ggufmake.llama import gpu
from ggufmake.llama.build import Build
from ggufmake.source.snapshot import Snapshot

# Snakemake lowers this to -j, and the job lowers it to the cores that it finds.
ALL_THREADS = 256
GB_PER_THREAD = 1
OVERLAPPING_JOBS = 4
# They take no core, so they have a limit of their own.
DOWNLOADS_AT_ONCE = 2
# A node with a CPU that the cache has not met compiles llama.cpp first.
COMPILER_MB, SPARE_MINUTES = 1500, 20


@dataclass(frozen=True)
class Demand:
    """Beyond the fixed memory, each is for one GB of unquantized weights. Memory and disk are in GB."""

    fixed_mb: int
    memory: float
    disk: float
    core_minutes: float


DEMANDS = {
    "bookkeeping": Demand(500, 0, 0, 1),
    "download": Demand(1000, 0, 1, 10),
    "convert": Demand(2500, 0.5, 1, 3),
    "quantize": Demand(COMPILER_MB, 0.05, 2, 30),  # an IQ type that is left to ggml takes this long
    "copy": Demand(COMPILER_MB, 0.05, 1, 2),
    "run briefly": Demand(COMPILER_MB, 1.2, 0, 10),
    "run at length": Demand(3000, 1.4, 0.5, 120),
    "tune": Demand(3000, 1.4, 1.5, 60),
}
LOCAL_KINDS = ("bookkeeping", "download")


def size_of(path: str | Path) -> int:
    return Path(path).stat().st_size if Path(path).is_file() else 0


def gigabytes(model: str) -> float:
    """Zero until the model is downloaded. Snakemake asks again when the job is ready to start."""
    weights = 0
    with suppress(OSError, UserError):
        snapshot = Snapshot.read(Path(paths.SNAPSHOT.format(model=model)))
        weights = sum(size_of(snapshot.path(name)) for name in snapshot.weights)
    return (weights or size_of(paths.BASE.format(model=model))) / 1e9


def overlapping_jobs(workflow: Workflow) -> int:
    return min(OVERLAPPING_JOBS, workflow.cores or OVERLAPPING_JOBS)


class Sizing:
    def __init__(self, workflow: Workflow, build: Build) -> None:
        self._workflow, self._uses_gpu = workflow, gpu.is_used(build.options)

    @property
    def _on_cluster(self) -> bool:
        return self._workflow.on_cluster

    @property
    def _cores(self) -> int:
        return self._workflow.cores or 1

    def local_threads(self, _: Any) -> int:
        """For a rule that runs on the login node, which others share."""
        return self._workflow.local_cores if self._on_cluster else ALL_THREADS

    def threads(self, wildcards: Any) -> int:
        """Alone on a machine, a job takes all of it. On a cluster, a modest request starts sooner."""
        return 2 + int(gigabytes(wildcards.model) / GB_PER_THREAD) if self._on_cluster else ALL_THREADS

    @property
    def in_turn(self) -> str:
        return json.dumps(not self._on_cluster)

    def quantize_threads(self, wildcards: Any) -> int:
        """Writing and hashing use one core, so on one machine a few jobs overlap, and take turns to encode."""
        return self.threads(wildcards) if self._on_cluster else math.ceil(self._cores / OVERLAPPING_JOBS)

    def encoder_threads(self, _: Any, threads: int) -> int:
        return threads if self._on_cluster else self._cores

    def resources(self, kind: str) -> dict[str, Callable[..., int]]:
        """Each further attempt doubles the memory and the time."""
        needs = DEMANDS[kind]

        def mem_mb(wildcards: Any, attempt: int) -> int:
            return math.ceil(needs.fixed_mb + 1000 * needs.memory * gigabytes(wildcards.model)) << (attempt - 1)

        def disk_mb(wildcards: Any) -> int:
            return math.ceil(100 + 1000 * needs.disk * gigabytes(wildcards.model))

        def runtime(wildcards: Any, threads: int, attempt: int) -> int:
            minutes = needs.core_minutes * gigabytes(wildcards.model) / max(1, threads)
            return math.ceil(SPARE_MINUTES + minutes) << (attempt - 1)

        asked: dict[str, Callable[..., int]] = {"mem_mb": mem_mb, "disk_mb": disk_mb, "runtime": runtime}
        if kind == "download":
            asked["downloads"] = lambda _: 1
        # Even a job that computes on the CPU loads the GPU's driver with llama.cpp.
        if self._uses_gpu and kind not in LOCAL_KINDS:
            asked["gpu"] = lambda _: int(self._on_cluster)  # which is not known until the run starts
        return asked
