"""Chooses one file, and says why in plain words."""

from ggufmake import console
from ggufmake.stages.evaluate.comparison import (
    Tolerance,
    closer,
    faster,
    figures,
    in_words,
    within_noise,
    worst_distance,
)
from ggufmake.stages.report.contents import FileEntry, Recommendation

# Conventions. At this mean KL divergence, perplexity is up by about 5%.
CLOSE_PREDICTIONS = Tolerance(kl=0.05)
# The cosine alone would flatter a model that puts all its vectors near one another.
CLOSE_SEARCHES = Tolerance(cosine=0.99, overlap=0.9)


def _figures(entry: FileEntry) -> str:
    return in_words(figures(entry["quality"]))


def _distance(entry: FileEntry) -> float:
    return worst_distance(entry["quality"])


def _choose(entries: list[FileEntry]) -> tuple[FileEntry, str]:
    tolerance = CLOSE_PREDICTIONS if "kl" in figures(entries[0]["quality"]) else CLOSE_SEARCHES
    close = [entry for entry in entries if tolerance.allows(entry["quality"])]
    best = close[0] if close else min(entries, key=_distance)
    choice = next(entry for entry in entries if within_noise(entry["quality"], best["quality"]))
    subject = "On its hardest text it" if len(choice["quality"]) > 1 else "It"
    figure = f"{subject} has {_figures(choice)}; ggufmake's rule of thumb for close is {in_words(tolerance.limits())}."
    if len(entries) == 1:
        why = "It is the only file measured: add more types to compare them."
    elif not close:
        why = "No file here stays close to the unquantized model, and this is the smallest of those that come nearest."
    elif choice is best:
        why = "It is the smallest file that stays close to the unquantized model."
    else:
        why = f"It is smaller than {best['type']}, which stays close to the unquantized model, and within noise of it."
    return choice, f"{why} {figure}{'' if close else ' Try a type with more bits.'}"


def recommend(entries: list[FileEntry]) -> Recommendation:
    """`entries` go from the smallest file to the largest."""
    (choice, reason), notes = _choose(entries), []
    ours, others = choice["quality"], [entry for entry in entries if entry is not choice]
    if ties := [entry["type"] for entry in others if within_noise(ours, entry["quality"])]:
        listed = " and ".join(filter(None, [", ".join(ties[:-1]), ties[-1]]))
        notes.append(f"Its quality is within the noise of {listed}, so they are not ranked.")
    if smaller := [entry for entry in others if entry["size"] < choice["size"] and closer(ours, entry["quality"])]:
        best = min(smaller, key=_distance)
        entry = next(entry for entry in smaller if within_noise(entry["quality"], best["quality"]))
        saving = console.size(choice["size"] - entry["size"])
        notes.append(f"Short of memory? {entry['type']} saves {saving}, at {_figures(entry)}.")
    if better := [entry for entry in others if entry["size"] > choice["size"] and closer(entry["quality"], ours)]:
        cost = console.size(better[0]["size"] - choice["size"])
        notes.append(f"Room to spare? For {cost} more, {better[0]['type']} has {_figures(better[0])}.")
    if note := _faster_file(choice, others):
        notes.append(note)
    return Recommendation(type=choice["type"], reason=reason, notes=notes)


def _faster_file(choice: FileEntry, others: list[FileEntry]) -> str | None:
    ours, verb = choice["speed"], "generates" if "generation" in choice["speed"] else "reads"
    for entry in others:
        rate, to_beat = (speed.get("generation", speed["prompt"]) for speed in (entry["speed"], ours))
        if not closer(choice["quality"], entry["quality"]) and faster(rate, to_beat):
            gain = rate["value"] / to_beat["value"] - 1
            return f"On this machine {entry['type']} {verb} {gain:.0%} faster, and is not measurably worse."
    return None
