"""What the rules that calibrate, evaluate and report ask of the config."""

import json
import re
from pathlib import Path

from ggufmake import files, paths, texts
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.run.plan import Plan, Wildcards, fail, file_state

# The location of the text that the model writes itself.
SELF = "self"
# More than any machine has. Snakemake lowers it to -j, and then has no core left for another job.
WHOLE_MACHINE = 1 << 16


def _existing(location: str) -> str:
    """A missing text stops the run before any costly step. It is no input: Snakemake would read braces in its name."""
    try:
        if location:
            texts.path_of(location)
    except UserError as error:
        fail(error)
    return location


def _folder(location: str) -> str:
    """Named for the location, so that to rename a text in the config measures nothing again."""
    if location == SELF:
        return SELF
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(location).stem)[:40].strip("-")
    return f"{stem or 'text'}-{files.digest(location)[:8]}"


class Measuring:
    def __init__(self, plan: Plan) -> None:
        self._config = plan.config
        named = plan.config.evaluation.texts or {"self-written": SELF}
        self._locations = {_folder(location): "" if location == SELF else location for location in named.values()}
        self.text_folders = [_folder(location) for location in named.values()]
        self.text_names = json.dumps(list(named))
        self.text_pattern = "|".join(self._locations)
        self.repetitions = min(20, max(3, round(3 * plan.config.evaluation.effort)))
        # A fingerprint covers only modules.
        self.template_digest = files.sha256(paths.PACKAGE / "report" / "page.html")[:16]

    def calibration_text(self, wildcards: Wildcards) -> str:
        location = self._config.models[wildcards.model].calibration_text
        return _existing(location if location and location != SELF else "")

    def hub_text(self, wildcards: Wildcards) -> str:
        locations = [*self._locations.values(), *(entry.calibration_text for entry in self._config.models.values())]
        return next(location for location in locations if location and files.digest(location) == wildcards.digest)

    def downloaded_text(self, wildcards: Wildcards) -> list[str]:
        location = self.evaluation_text(wildcards) if wildcards.get("text") else self.calibration_text(wildcards)
        return [str(texts.path_of(location))] if texts.is_on_hub(location) else []

    def evaluation_text(self, wildcards: Wildcards) -> str:
        return _existing(self._locations[wildcards.text])

    def evaluation_file_state(self, wildcards: Wildcards) -> str:
        return files.digest(file_state(self.evaluation_text(wildcards) or None))

    def imatrix_record(self, wildcards: Wildcards) -> list[str]:
        """That of the imatrix which the configured types use, if any does."""
        setting = self._config.models[wildcards.model].imatrix
        if isinstance(setting, str):
            return [paths.SUPPLIED_IMATRIX_RECORD.format(model=wildcards.model)]
        used = (pin.TYPES.keys() if setting else pin.NEED_IMATRIX) & {*self._config.quants}
        return [paths.IMATRIX_RECORD.format(model=wildcards.model)] if used else []
