"""The quantized files that a run still has to make. The first job of a model makes them all, in one pass over it.

The run places an order for each in scratch space. A job that fills one leaves the file there, for its own job to check.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ggufmake import files, paths
from ggufmake.errors import UserError
from ggufmake.manifest import VariantSettings

SUFFIX = ".order"


@dataclass(frozen=True)
class Order:
    name: str  # of the file
    base: str
    imatrix: str | None
    quant: str
    variant: VariantSettings | None

    @property
    def digest(self) -> str:
        return files.digest(json.dumps(asdict(self)))  # with its pins in their order

    @property
    def ready(self) -> Path:
        """Where the file waits, if another job has made it."""
        return paths.SCRATCH / self.name

    def place(self) -> None:
        paths.SCRATCH.mkdir(parents=True, exist_ok=True)
        self.ready.with_suffix(SUFFIX).write_text(json.dumps(asdict(self)))

    def withdraw(self) -> None:
        self.ready.with_suffix(SUFFIX).unlink(missing_ok=True)

    def alike(self) -> Iterator[Order]:
        """The other orders that read the same files."""
        for path in sorted(paths.SCRATCH.glob(f"*{SUFFIX}")):
            with suppress(OSError, UserError):  # one that is half written is left to its own job
                other = Order(**files.read_json(path))
                if (other.base, other.imatrix) == (self.base, self.imatrix) and other.name != self.name:
                    yield other
