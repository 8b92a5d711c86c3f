"""Stage: lists the types that a recipe allows each tensor, and refuses at once a recipe that cannot be met."""

from pathlib import Path
from typing import TypedDict

from ggufmake import console, files
from ggufmake.errors import UserError
from ggufmake.llama import forecast
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import EMBEDDING, OUTPUT, GgufFile
from ggufmake.llama.quantizer import Quantizer, pinned_types
from ggufmake.llama.whole_gguf import ALIGNMENT
from ggufmake.manifest import RecipeSettings
from ggufmake.stages.recipe import grid, speed

SLOWDOWN = 1.03
# A recipe's speed is held to that of the nearest of these in size, whose name its file also carries inside.
PEERS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "q8_0")


class RecipeOptions(TypedDict):
    """The bytes and the picoseconds of each tensor at each type, and the most that all may take together."""

    peer: str
    budget: int
    time_budget: float
    sizes: dict[str, dict[str, int]]
    times: dict[str, dict[str, int]]


def _pinned(base: GgufFile, ggml: Ggml, names: list[str], pins: dict[str, str]) -> dict[str, str]:
    found = pinned_types(names, pins)
    for name, kind in found.items():
        if (width := base.tensors[name].shape[0]) % ggml.block_size(kind):
            raise UserError(
                f"{name} is {width} wide, and {kind} needs a width that divides by {ggml.block_size(kind)}.",
                f"Pin it to one of {', '.join(grid.candidates(ggml, width))}.",
            )
    return found


def run(base: Path, name: str, recipe: RecipeSettings, build: Build, output: Path) -> None:
    """Write each tensor's size and time at each type that it may have, and how much of each they may take together."""
    file, ggml = GgufFile(base, build), Ggml(build)
    names = Quantizer.changeable(build, file)
    pinned = _pinned(file, ggml, names, recipe["pin"])
    start = forecast.plan(build, base, recipe["start"], with_imatrix=True).types if recipe["start"] else {}

    def size(name: str, kind: str) -> int:
        tensor = file.tensors[name]
        return -(-tensor.rows * ggml.row_bytes(kind, tensor.shape[0]) // ALIGNMENT) * ALIGNMENT

    def allowed(name: str) -> list[str]:
        if name in pinned or not recipe["size"]:
            return [pinned.get(name) or start[name]]
        kinds = grid.candidates(ggml, file.tensors[name].shape[0])
        return [start[name], *(k for k in kinds if size(name, k) > size(name, start[name]))] if start else kinds

    sizes = {name: {kind: size(name, kind) for kind in allowed(name)} for name in names}
    cheapest = {name: min(kinds, key=kinds.__getitem__) for name, kinds in sizes.items()}
    least = forecast.size_with(file, cheapest) + ALIGNMENT
    if (spare := (limit := recipe["size"] or least) - least) < 0:
        raise UserError(
            f"The recipe {name} allows {console.size(limit)}, and the smallest file that it can make is "
            f"{console.size(least)} ({least} bytes).",
            "Raise its size" + (", or drop its start or pins." if start or pinned else ", or use a stock IQ type."),
        )
    plans = {quant: forecast.plan(build, base, quant, with_imatrix=True).types for quant in PEERS}
    peer = min(PEERS, key=lambda quant: abs(forecast.size_with(file, plans[quant]) - least - spare))

    def time(name: str, kind: str) -> int:
        """An embedding that is not also the output is only looked up. A type that is not ours to choose is left out."""
        is_free = len(sizes[name]) == 1 or (name == EMBEDDING and OUTPUT in sizes)
        return 0 if is_free else speed.picoseconds(kind, file.tensors[name].rows, file.tensors[name].shape[0])

    times = {name: {kind: time(name, kind) for kind in kinds} for name, kinds in sizes.items()}
    usual = sum(time(name, plans[peer][name]) for name in names)
    options: RecipeOptions = {
        "peer": peer,
        "budget": spare + sum(sizes[name][kind] for name, kind in cheapest.items()),
        "time_budget": max(SLOWDOWN * usual, sum(times[name][kind] for name, kind in cheapest.items())),
        "sizes": sizes,
        "times": times,
    }
    files.write_json(output, options)
