"""Decides whether two measurements differ by more than their noise.

A file's distance from the unquantized one is its KL divergence or, for an embedding model or a reranker, 1 - cosine.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from ggufmake.measurements import AnyScore, Estimate

# Student's t gives 95% confidence at 2.4 standard errors for the fewest runs that a text is cut into.
STANDARD_ERRORS = 2.5
# A few timings in a row agree better than timings minutes apart do.
TIMING_DRIFT = 0.05

Scores = Mapping[str, AnyScore]


def distance(score: AnyScore) -> Estimate:
    if "kl" in score:
        return score["kl"]
    return {"value": 1 - score["cosine"]["value"], "error": score["cosine"]["error"]}


def hardest(scores: Scores) -> AnyScore:
    """The score on the text where a file does worst."""
    return max(scores.values(), key=lambda score: distance(score)["value"])


def worst_distance(scores: Scores) -> float:
    return distance(hardest(scores))["value"]


def figures(scores: Scores) -> dict[str, float]:
    """Those that a Tolerance can limit, under its names, each from the text where it is worst."""
    overlaps = [score["top_ten_overlap"]["value"] for score in scores.values() if "cosine" in score]
    if overlaps:
        return {"cosine": 1 - worst_distance(scores), "overlap": min(overlaps)}
    return {"kl": worst_distance(scores)}


def in_words(found: Mapping[str, float]) -> str:
    """Of a file's figures, or of a tolerance's limits."""
    forms = {"kl": "a mean KL divergence of {:.3g}", "cosine": "a mean cosine of {:.5g}"}
    forms["overlap"] = "a top-ten overlap of {:.1%}"
    return " and ".join(forms[name].format(value).replace(".0%", "%") for name, value in found.items())


@dataclass(frozen=True)
class Tolerance:
    """The highest KL divergence, and the lowest cosine and overlap, that a file may have on any text."""

    kl: float | None = None
    cosine: float | None = None
    overlap: float | None = None

    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    def allows(self, scores: Scores) -> bool:
        found = figures(scores)
        # The mean of some tenths can fall short of 0.9 by a rounding error.
        return all(
            found[name] <= limit if name == "kl" else round(found[name], 9) >= limit
            for name, limit in self.limits().items()
        )


def _runs(score: AnyScore) -> list[float]:
    return score["kl_by_run"] if "kl" in score else score["distance_by_run"]


def closer_on(one: AnyScore, other: AnyScore) -> bool:
    """Whether its distance on one text is measurably lower.

    Both files read the same tokens, so the test is on their differences, from which a passage's difficulty drops out.
    """
    gains = [theirs - ours for ours, theirs in zip(_runs(one), _runs(other), strict=True)]
    return statistics.fmean(gains) > STANDARD_ERRORS * statistics.stdev(gains) / math.sqrt(len(gains))


def closer(one: Scores, other: Scores) -> bool:
    """Measurably closer on some text, and on none measurably further."""
    pairs = [(one[text], other[text]) for text in one]
    return any(closer_on(*pair) for pair in pairs) and not any(closer_on(*reversed(pair)) for pair in pairs)


def within_noise(one: Scores, other: Scores) -> bool:
    return not any(closer_on(one[text], other[text]) or closer_on(other[text], one[text]) for text in one)


def faster(one: Estimate, other: Estimate) -> bool:
    noise = max(STANDARD_ERRORS * math.hypot(one["error"], other["error"]), TIMING_DRIFT * other["value"])
    return one["value"] - other["value"] > noise
