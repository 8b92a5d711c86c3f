"""Decides whether two measurements differ by more than their noise."""

import math
import statistics
from collections.abc import Mapping

from ggufmake.measurements import Estimate, Score

# Student's t gives 95% confidence at 2.4 standard errors for the fewest runs that a text is cut into.
STANDARD_ERRORS = 2.5
# A few timings in a row agree better than timings minutes apart do.
TIMING_DRIFT = 0.05

Scores = Mapping[str, Score]


def closer_on(one: Score, other: Score) -> bool:
    """Whether its KL divergence on one text is measurably lower.

    Both files read the same tokens, so the test is on their differences, from which a passage's difficulty drops out.
    """
    gains = [theirs - ours for ours, theirs in zip(one["kl_by_run"], other["kl_by_run"], strict=True)]
    return statistics.fmean(gains) > STANDARD_ERRORS * statistics.stdev(gains) / math.sqrt(len(gains))


def closer(one: Scores, other: Scores) -> bool:
    """Measurably closer on some text, and on none measurably further."""
    pairs = [(one[text], other[text]) for text in one]
    return any(closer_on(*pair) for pair in pairs) and not any(closer_on(*reversed(pair)) for pair in pairs)


def within_noise(one: Scores, other: Scores) -> bool:
    return not any(closer_on(one[text], other[text]) or closer_on(other[text], one[text]) for text in one)


def worst_kl(scores: Scores) -> float:
    return float(max(score["kl"]["value"] for score in scores.values()))


def faster(one: Estimate, other: Estimate) -> bool:
    noise = max(STANDARD_ERRORS * math.hypot(one["error"], other["error"]), TIMING_DRIFT * other["value"])
    return one["value"] - other["value"] > noise
