"""Turns figures for each token into estimates with standard errors."""

import numpy as np
from numpy.typing import NDArray

from ggufmake.measurements import Estimate, Score

Values = NDArray[np.float64]

# Neighbouring tokens are alike, so whatever must not overstate its certainty works on runs of them.
RUN_LENGTH = 64
FEWEST_RUNS = 8
RESAMPLES = 200


def mean(values: Values) -> Estimate:
    return {"value": float(values.mean()), "error": float(values.std(ddof=1) / np.sqrt(len(values)))}


def _exp_of_mean(values: Values) -> Estimate:
    exponent = mean(values)
    value = float(np.exp(exponent["value"]))
    return {"value": value, "error": value * exponent["error"]}


def _runs(values: Values) -> list[Values]:
    return np.array_split(values, max(FEWEST_RUNS, len(values) // RUN_LENGTH))


def means_of_runs(values: Values) -> list[float]:
    return [float(f"{run.mean():.6g}") for run in _runs(values)]


def _percentile(runs: list[Values], rank: float) -> Estimate:
    draws = np.random.default_rng(0).integers(len(runs), size=(RESAMPLES, len(runs)))
    resampled = [np.percentile(np.concatenate([runs[index] for index in draw]), rank) for draw in draws]
    return {"value": float(np.percentile(np.concatenate(runs), rank)), "error": float(np.std(resampled, ddof=1))}


def summarize(divergence: Values, loss: Values, reference_loss: Values, same_top: Values) -> Score:
    """The means and their errors are defined as in llama-perplexity. It gives the percentile no error."""
    return {
        "kl": mean(divergence),
        "kl_99": _percentile(_runs(divergence), 99),
        "perplexity": _exp_of_mean(loss),
        "reference_perplexity": _exp_of_mean(reference_loss),
        "perplexity_ratio": _exp_of_mean(loss - reference_loss),
        "same_top": mean(same_top),
        "kl_by_run": means_of_runs(divergence),
    }
