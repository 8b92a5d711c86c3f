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


def _text_file(location: str) -> list[Path]:
    """As an input, a missing text stops the run before any costly step."""
    try:
        file = texts.local_file(location) if location else None
    except UserError as error:
        fail(error)
    return [file] if file else []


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
        return location if location and location != SELF else ""

    def calibration_file(self, wildcards: Wildcards) -> list[Path]:
        return _text_file(self.calibration_text(wildcards))

    def evaluation_text(self, wildcards: Wildcards) -> str:
        return self._locations[wildcards.text]

    def evaluation_file(self, wildcards: Wildcards) -> list[Path]:
        return _text_file(self.evaluation_text(wildcards))

    def evaluation_file_state(self, wildcards: Wildcards) -> str:
        """Catches a text that is replaced by an older file."""
        return files.digest(file_state(self.evaluation_text(wildcards) or None))

    def imatrix_record(self, wildcards: Wildcards) -> list[str]:
        """That of the imatrix which the configured types use, if any does."""
        setting = self._config.models[wildcards.model].imatrix
        if isinstance(setting, str):
            return [paths.SUPPLIED_IMATRIX_RECORD.format(model=wildcards.model)]
        used = setting or pin.NEED_IMATRIX.intersection(self._config.quants)
        return [paths.IMATRIX_RECORD.format(model=wildcards.model)] if used else []
