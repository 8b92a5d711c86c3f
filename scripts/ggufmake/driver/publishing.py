"""What the publish rule asks of the config."""

import json
from collections.abc import Callable
from pathlib import Path

from ggufmake import digests, paths, records
from ggufmake.config import Config
from ggufmake.driver import adoption
from ggufmake.driver.plan import Wildcards
from ggufmake.driver.step import Param, Step


class Publishing:
    def __init__(self, config: Config) -> None:
        self._config = config

    def quants(self, wildcards: Wildcards) -> Param:
        return Param(json.dumps(quants := self._config.quants_of(wildcards.model)), quants)

    def calibration(self, wildcards: Wildcards) -> list[str]:
        """The corpus and the imatrix that we made for the configured types."""
        model, quants = wildcards.model, self._config.quants_of(wildcards.model)
        patterns = []
        if any(self._config.makes_imatrix(model, quant) for quant in quants):
            patterns = [paths.CORPUS, paths.IMATRIX]
        elif self._config.models[model].recipes.keys() & quants:
            patterns = [paths.CORPUS]
        return [pattern.format(model=model) for pattern in patterns]

    def evaluations(self, wildcards: Wildcards) -> Param:
        """They are no inputs: a new one is picked up by the next run, and a missing or stale one is not made."""
        model = wildcards.model
        found = (Path(paths.EVALUATION.format(model=model, quant=quant)) for quant in self._config.quants_of(model))
        return Param("", [digests.of(path) for path in found if path.exists()])

    def edited(self, name: str) -> Callable[[Wildcards], Param]:
        """A file in the folder that the publisher has written or edited, and that stands in for ours."""

        def find(wildcards: Wildcards) -> Param:
            listing = paths.PUBLISH_CHECKSUMS.format(model=wildcards.model)
            path = Path(listing).with_name(name)
            record = records.load(listing) or adoption.claim(Step("publish", {"model": wildcards.model}, [listing]))
            is_ours = record and record.state(str(path)) is records.State.WHOLE
            is_theirs = not is_ours and path.is_file() and path.stat().st_size
            return Param(str(path), watches=str(path)) if is_theirs else Param("")

        return find
