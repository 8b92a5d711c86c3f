"""What the publish rules ask of the config."""

import json
from functools import cache
from pathlib import Path

from ggufmake import files, paths
from ggufmake.config import Config
from ggufmake.run.plan import Wildcards


class Publishing:
    def __init__(self, config: Config) -> None:
        self._config = config
        # Fixed at the start of a run, so that an evaluation made during it leaves the folder stale.
        self._settings = cache(self._compute_settings)

    def settings(self, wildcards: Wildcards) -> str:
        return self._settings(wildcards.model)

    def _compute_settings(self, model: str) -> str:
        """Evaluations are params, not inputs: a new one is picked up, and a missing or stale one is not made."""
        entry, quants = self._config.models[model], self._config.quants_of(model)
        evaluations = [Path(paths.EVALUATION.format(model=model, quant=quant)) for quant in quants]
        settings = {
            "quants": quants,
            "split_size": self._config.split_size,
            "adapter": bool(entry.adapter and not entry.adapter.merge),
            "own_imatrix": entry.imatrix if isinstance(entry.imatrix, str) else None,
            "own_text": bool(entry.calibration_text),
            "evaluations": [files.sha256(path) for path in evaluations if path.exists()],
        }
        return json.dumps(settings)
