"""Chooses one file, and says why in plain words."""

from ggufmake import console
from ggufmake.stages.evaluate.comparison import closer, faster, within_noise, worst_kl
from ggufmake.stages.report.contents import FileEntry, Recommendation

# A convention: at this mean KL divergence, perplexity is up by about 5%.
CLOSE_ENOUGH = 0.05


def _kl(entry: FileEntry) -> str:
    return f"{worst_kl(entry['quality']):.3g}"


def _choose(entries: list[FileEntry]) -> tuple[FileEntry, str]:
    close = [entry for entry in entries if worst_kl(entry["quality"]) <= CLOSE_ENOUGH]
    best = close[0] if close else min(entries, key=lambda entry: worst_kl(entry["quality"]))
    choice = next(entry for entry in entries if within_noise(entry["quality"], best["quality"]))
    where = " on its hardest text" if len(choice["quality"]) > 1 else ""
    figure = f"Its mean KL divergence{where} is {_kl(choice)}; ggufmake's rule of thumb for close is {CLOSE_ENOUGH}."
    if len(entries) == 1:
        why = "It is the only file measured: list more types in `quants` to compare them."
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
        notes.append(f"Its quality is within the noise of {' and '.join(ties)}, so they are not ranked.")
    if smaller := [entry for entry in others if entry["size"] < choice["size"] and closer(ours, entry["quality"])]:
        best = min(smaller, key=lambda entry: worst_kl(entry["quality"]))
        entry = next(entry for entry in smaller if within_noise(entry["quality"], best["quality"]))
        saving = console.size(choice["size"] - entry["size"])
        notes.append(f"Short of memory? {entry['type']} saves {saving}, at a KL divergence of {_kl(entry)}.")
    if better := [entry for entry in others if entry["size"] > choice["size"] and closer(entry["quality"], ours)]:
        cost = console.size(better[0]["size"] - choice["size"])
        notes.append(f"Room to spare? For {cost} more, {better[0]['type']} has a KL divergence of {_kl(better[0])}.")
    speed = choice["speed"]["generation"]
    for entry in others:
        if not closer(ours, entry["quality"]) and faster(entry["speed"]["generation"], speed):
            gain = entry["speed"]["generation"]["value"] / speed["value"] - 1
            notes.append(f"On this machine {entry['type']} generates {gain:.0%} faster, and is not measurably worse.")
            break
    return Recommendation(type=choice["type"], reason=reason, notes=notes)
