"""Takes the projector out of the plan of a model that has none.

Snakemake builds its graph before anything is downloaded, so that graph gives every model a projector.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ggufmake import paths, records
from ggufmake.driver.step import Step
from ggufmake.errors import UserError
from ggufmake.source.snapshot import Snapshot


def has_one(model: str) -> bool:
    """As far as is known. Once the snapshot has been deleted, only the projector's own record tells."""
    with suppress(OSError, UserError, TypeError):
        return Snapshot.read(Path(paths.SNAPSHOT.format(model=model))).has_projector
    return records.place_of(paths.PROJECTOR.format(model=model)).exists()


class Pruning:
    """A projector that was asked for by name stays, so that its job can say why there is none."""

    def __init__(self, steps: list[Step], asked: Collection[str]) -> None:
        named = {step.model for step in steps if "projector" in step.rule and {*step.outputs} & {*asked}}
        self._doubtful = [step for step in steps if step.rule == "projector" and step.model not in named]
        outputs = {path for step in self._doubtful for path in step.outputs}
        readers = (step for step in steps if not outputs.isdisjoint([*step.inputs, *step.means]))
        self._declared = {step: (step.inputs.copy(), step.means.copy()) for step in readers}

    def apply(self) -> set[Step]:
        """Leaves each step with just the inputs that it really has. Returns the steps that have nothing to make."""
        needless = {step for step in self._doubtful if not has_one(step.wildcards["model"])}
        absent = {path for step in needless for path in step.outputs}
        for step, declared in self._declared.items():
            for present, every in zip((step.inputs, step.means), declared, strict=True):
                present[:] = [path for path in every if path not in absent]
        return needless
