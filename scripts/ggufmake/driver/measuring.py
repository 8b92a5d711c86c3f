"""What the rules that calibrate, evaluate and report ask of the config."""

import json
import re
from pathlib import Path

from ggufmake import files, paths
from ggufmake.config import Config
from ggufmake.driver.plan import Wildcards
from ggufmake.driver.step import Param
from ggufmake.measurements import SELF_WRITTEN
from ggufmake.text import texts
from ggufmake.text.texts import SELF

# More than any machine has. Snakemake lowers it to -j, and then has no core left for another job.
WHOLE_MACHINE = 1 << 16


def _text(location: str, value: str) -> Param:
    """A user's file is no input, because Snakemake would read braces in its path."""
    is_local = location and not texts.on_hub(location)
    return Param(location, value if location else SELF, watches=str(texts.path_of(location)) if is_local else None)


def _folder(location: str) -> str:
    """Named for the location, so that to rename a text in the config measures nothing again."""
    if location == SELF:
        return SELF
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(location).stem)[:40].strip("-")
    return f"{stem or 'text'}-{files.digest(location)[:8]}"


class Measuring:
    def __init__(self, config: Config) -> None:
        self._config = config
        named = config.evaluation.texts or {SELF_WRITTEN: SELF}
        self._locations = {_folder(location): "" if location == SELF else location for location in named.values()}
        self.text_folders = [_folder(location) for location in named.values()]
        self.text_names = Param(json.dumps(list(named)), list(named))
        self.text_pattern = "|".join(self._locations)
        self.repetitions = min(20, max(3, round(3 * config.evaluation.effort)))

    def _location(self, wildcards: Wildcards) -> str:
        if wildcards.get("text"):
            return self._locations[wildcards.text]
        location = self._config.models[wildcards.model].calibration_text
        return location if location and location != SELF else ""

    def calibration_text(self, wildcards: Wildcards) -> Param:
        return _text(location := self._location(wildcards), texts.form_of(location))

    def evaluation_text(self, wildcards: Wildcards) -> Param:
        return _text(location := self._location(wildcards), texts.public_name(location))

    def hub_text(self, wildcards: Wildcards) -> str:
        locations = [*self._locations.values(), *(entry.calibration_text for entry in self._config.models.values())]
        wanted = Path(paths.TEXT.format(digest=wildcards.digest))
        return next(texts.file_of(location) for location in locations if location and texts.path_of(location) == wanted)

    def downloaded_text(self, wildcards: Wildcards) -> list[str]:
        return [str(texts.path_of(location))] if texts.on_hub(location := self._location(wildcards)) else []

    def imatrix_record(self, wildcards: Wildcards) -> list[str]:
        """That of the imatrix which the configured types use, if any does."""
        model = wildcards.model
        if isinstance(self._config.models[model].imatrix, str):
            return [paths.SUPPLIED_IMATRIX_RECORD.format(model=model)]
        is_used = any(self._config.makes_imatrix(model, quant) for quant in self._config.quants_of(model))
        return [paths.IMATRIX_RECORD.format(model=model)] if is_used else []
