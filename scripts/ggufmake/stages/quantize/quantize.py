"""Stage: makes one quantized file. llama-quantize plans and writes it; we hand it tensors that are already encoded."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ggufmake import console, digests, files, manifest, paths
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Quantizer
from ggufmake.llama.runtime import Model, finite
from ggufmake.manifest import Check, Description, Inputs, Manifest, VariantSettings
from ggufmake.stages.quantize import sharing, staging


def run(
    base: Path,
    quant: str,
    imatrix: list[Path],
    supplied_imatrix: str,
    fast: bool,
    in_turn: bool,
    build: Build,
    output: Path,
    variant: VariantSettings | None = None,
) -> None:
    """Quantize to a stock type or a variant of one, with stock llama-quantize's bytes.

    Jobs that run `in_turn` share their threads: one encodes, while the others write and check on one thread each.
    """
    imatrix = [Path(supplied_imatrix)] if supplied_imatrix else imatrix
    quantizer = Quantizer(build, quant.lower(), imatrix[0] if imatrix else None)
    origin, source = manifest.read(base), GgufFile(base, build)
    quantizer, plan = quantizer.varied(variant, source) if variant else (quantizer, quantizer.plan(base))
    # Two files with the same `inputs` hold the same bytes wherever they give a tensor the same type.
    inputs: Inputs = {
        "unquantized": {"file": base.name, "sha256": origin["sha256"]},
        "imatrix": {"file": imatrix[0].name, "sha256": digests.of(imatrix[0])} if imatrix else None,
        "quantizer": build.quantizer_identity(),
    }
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as turn:
        file, staged = Path(scratch, output.name), Path(scratch, sharing.STAGED)
        if in_turn:
            turn.enter_context(files.locked(paths.WORK / "locks" / "encoding.lock"))
        ready = staging.prepare(source, plan, quantizer, sharing.Siblings(base, inputs, build), staged) if fast else {}
        remaining = {
            name: tensor.weights
            for name, tensor in source.tensors.items()
            if name not in ready and plan.types[name] != tensor.type
        }
        if ready and not remaining:
            sharing.offer(GgufFile(staged, build), inputs)
            turn.close()
        progress = console.Progress(f"Quantizing {output.name}", sum(remaining.values()))
        quantizer.write(staged if ready else base, file, lambda name: progress.add(remaining.get(name, 0)))
        with manifest.sealing(file) as sha256:
            result = GgufFile(file, build)
            tensors = sharing.offer(result, inputs)
            turn.close()
            staged.unlink(missing_ok=True)
            checks = checked(result, source, plan.types, replace(build, threads=1), origin)
        routes = {route: list(ready.values()).count(route) for route in (staging.ENCODED, staging.REUSED)}
        content: Description = {
            **manifest.lineage(origin),
            "checks": checks,
            "type": quant.lower(),
            "inputs": inputs,
            "work": routes | {"left_to_llama_quantize": len(remaining)},
            "fallbacks": plan.fallbacks,
            "tensors": tensors,
            **manifest.made_by("quantize", origin),
        }
        if variant:
            content["variant"] = variant
        manifest.hand_over(file, sha256.result(), output, content)


def checked(
    result: GgufFile, source: GgufFile, types: dict[str, str], build: Build, origin: Manifest
) -> dict[str, Check]:
    """Checks a quantized file. Returns the result after those of the unquantized file."""
    remedy = "Choose another type. If this one works with `fast_encoders: false`, report the fault."
    for name, original in source.tensors.items():
        tensor = result.tensors.get(name)
        if not tensor or (tensor.type, tensor.shape) != (types.get(name), original.shape):
            raise UserError(f"{result.path.name} does not hold {name} as planned.", remedy)
    with Model(build, result.path) as model:
        if not finite(model.outputs(model.tokenize("Hello there", add_special=True)[:2])):
            raise UserError(f"{result.path.name} gives logits that are not finite.", remedy)
    return origin["checks"] | {"quantized": {"result": "passed", "tensors": len(types)}}
