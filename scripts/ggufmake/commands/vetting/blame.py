"""Finds the keys that make checks fail, by putting them right and trying again."""

from collections.abc import Callable

from ggufmake.commands.vetting import settings
from ggufmake.commands.vetting.settings import Settings
from ggufmake.commands.vetting.trials import Results, Trials
from ggufmake.commands.vetting.verdict import FAILED

Culprits = dict[str, list[str]]


def failing(results: Results) -> set[str]:
    return {name for name, check in results.items() if check["result"] == FAILED}


def of_failures(
    trial: Callable[[Settings], Results], results: Results, found: Settings, wanted: Settings, suspects: list[str]
) -> tuple[Culprits, bool]:
    """The keys to correct, each with the checks that fail without that, and whether no check fails with them all."""
    if not failing(results) or not suspects:
        return {}, not failing(results)
    incurable = failing(trial(settings.corrected(found, wanted, suspects)))
    if not failing(results) - incurable or "loading" in incurable:
        return {}, False
    culprits: Culprits = {}
    for place, key in enumerate(suspects):
        others = [*culprits, *suspects[place + 1 :]]
        if broken := failing(trial(settings.corrected(found, wanted, others)) if others else results) - incurable:
            culprits[key] = sorted(broken)
    return culprits, not incurable


def of_changed_outputs(trials: Trials, found: Settings, wanted: Settings, suspects: list[str]) -> list[str]:
    """Wrong values whose effect is too small for the checks, such as a norm's epsilon.

    A key that only one side has is left to the checks: it may be another way to say the same.
    """
    changed = [key for key in suspects if (key in found and key in wanted) or key.endswith(".pooling_type")]
    if not changed or not (before := trials.fingerprint(found)):
        return []
    return [
        key for key in changed if trials.fingerprint(settings.corrected(found, wanted, [key])) not in (before, None)
    ]
