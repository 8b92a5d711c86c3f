"""Stage: makes a recipe's file. We choose and round the tensors, and llama-quantize writes them as they are."""

import tempfile
from pathlib import Path

from ggufmake import console, digests, files, manifest, paths
from ggufmake.errors import UserError
from ggufmake.llama import imatrix_file
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Quantizer
from ggufmake.manifest import Description, Inputs, RecipeSettings
from ggufmake.stages.quantize import quantize, sharing
from ggufmake.stages.recipe import allocation, calibration, grid
from ggufmake.stages.recipe.checkpoints import Checkpoints, Draft
from ggufmake.stages.recipe.costs import Sensitivities
from ggufmake.stages.recipe.layers import LayerwiseRounder
from ggufmake.stages.recipe.network import USE_STOCK
from ggufmake.stages.recipe.options import RecipeOptions

MOST_UNMEASURED = 0.05
PROMISE = "The same bytes are promised on the same kind of CPU, with the same number of threads and the same versions."


def _choose(source: GgufFile, options: RecipeOptions, costs: allocation.ByTensorAndType) -> dict[str, str]:
    sizes = options["sizes"]
    unmeasured = {name: source.tensors[name].weights for name in sizes if name not in costs and len(sizes[name]) > 1}
    if sum(unmeasured.values()) > MOST_UNMEASURED * sum(source.tensors[name].weights for name in sizes):
        raise UserError(
            f"A recipe cannot measure {max(unmeasured, key=unmeasured.__getitem__)} or any tensor like it "
            f"({len(unmeasured)} in all), because they are not plain matrices that every token passes through.",
            f"Pin their types. Or: {USE_STOCK}",
        )
    # What was not measured is taken to matter as much, weight for weight, as the most sensitive tensor that was.
    complete = {name: dict(kinds) for name, kinds in costs.items()}
    worst = max(kinds.get("q8_0", 0) / source.tensors[name].weights for name, kinds in costs.items())
    for name, kinds in sizes.items():
        weights, known = source.tensors[name].weights, complete.setdefault(name, {})
        unit = known.get("q8_0", worst * weights)
        known |= {kind: unit * 4 ** (8.5 - 8 * size / weights) for kind, size in kinds.items() if kind not in known}
    return allocation.solve(complete, sizes, options["budget"], options["times"], options["time_budget"])


def run(
    snapshot: Path,
    adapter: list[Path],
    base: Path,
    corpus: Path,
    sensitivity: Path,
    options: Path,
    name: str,
    recipe: RecipeSettings,
    build: Build,
    output: Path,
) -> None:
    """Choose each tensor's type, and round it with error compensation. A killed job resumes at its last layer."""
    origin = manifest.read(base)
    source, ggml = GgufFile(base, build), Ggml(build)
    sensitivities = Sensitivities.read(sensitivity)
    costs = sensitivities.costs if recipe["compensate"] else sensitivities.plain_costs
    allowed: RecipeOptions = files.read_json(options)
    types = _choose(source, allowed, costs)
    # llama-quantize asks for an imatrix for the IQ1 to IQ3 types, even to copy them. Its path goes into the header.
    is_asked = any(kind.startswith("iq") and not kind.startswith("iq4") for kind in types.values())
    stand_in = paths.DRAFTS / output.stem / "unused.imatrix"
    quantizer = Quantizer(build, allowed["peer"], stand_in if is_asked else None, types)
    inputs: Inputs = {
        "unquantized": {"file": base.name, "sha256": origin["sha256"]},
        "imatrix": None,
        "quantizer": build.quantizer_identity(),
        "corpus": {"file": corpus.name, "sha256": files.sha256(corpus)},
        "machine": calibration.machine(),
        "threads": build.threads,
    }
    checkpoints = Checkpoints(
        paths.DRAFTS / output.stem,
        files.digest(inputs, types, recipe, manifest.made_by("tune"), digests.of(sensitivity)),
    )
    draft = Draft(checkpoints, source, {name: types[name] for name in types if name in costs})
    if draft.done:
        console.say(f"Resuming {output.name}: {console.counted(len(draft.done), 'tensor')} already rounded.")

    with tempfile.TemporaryDirectory() as scratch:
        network, batches = calibration.load(build, snapshot, adapter, base, corpus, Path(scratch))
        if recipe["compensate"]:
            LayerwiseRounder(network, ggml, draft, sensitivities, batches).run(f"Tuning {output.name}")
        else:
            for tensor, arrays in sensitivities.arrays.items():
                weights = network.weights(tensor).numpy()
                draft.write(tensor, grid.encode(ggml, types[tensor], weights, arrays["energy"].numpy()))
        for other in source.tensors.keys() - costs.keys():  # llama-quantize rounds any of these that it must
            draft.write(other, source.data(other))

        result = Path(scratch, output.name)
        stand_in.write_bytes(imatrix_file.STAND_IN)
        quantizer.write(draft.path, result, lambda _: None)
        if result.stat().st_size > (recipe["size"] or float("inf")):
            raise RuntimeError(f"{output.name} came out larger than its recipe allows")
        with manifest.sealing(result) as sha256:
            planned = {tensor.name: tensor.type for tensor in source.tensors.values()} | types
            written = GgufFile(result, build)
            checks = quantize.checked(written, source, planned, build, origin)
        expected = sum(costs.get(tensor, {}).get(kind, 0) for tensor, kind in types.items())
        content: Description = {
            **manifest.lineage(origin),
            "checks": checks,
            "type": name.lower(),
            "inputs": inputs,
            "fallbacks": {},
            "tensors": sharing.entries(written),
            "recipe": {**recipe, "estimated_kl": round(expected, 6), "reproducibility": PROMISE},
            **manifest.made_by("tune", origin),
        }
        manifest.hand_over(result, sha256.result(), output, content)
    checkpoints.clear()
