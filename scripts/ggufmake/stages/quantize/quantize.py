"""Stage: makes one quantized file. It checks the file that it writes, or that another job has written for it."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ggufmake import digests, files, manifest, paths
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.runtime import Model, finite
from ggufmake.manifest import Check, Description, Inputs, Manifest, VariantSettings
from ggufmake.stages.quantize import sharing
from ggufmake.stages.quantize.orders import Order
from ggufmake.stages.quantize.writing import Writer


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

    Jobs that run `in_turn` share their threads: one encodes, while the others check on one thread each.
    On a cluster only those wait for each other that have most of their work in common.
    """
    imatrix = [Path(supplied_imatrix)] if supplied_imatrix else imatrix
    order = Order(output.name, str(base), str(imatrix[0]) if imatrix else None, quant.lower(), variant)
    origin = manifest.read(base)
    # Two files with the same `inputs` hold the same bytes wherever they give a tensor the same type.
    inputs: Inputs = {
        "unquantized": {"file": base.name, "sha256": origin["sha256"]},
        "imatrix": {"file": imatrix[0].name, "sha256": digests.of(imatrix[0])} if imatrix else None,
        "quantizer": build.quantizer_identity(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        file, writer = Path(scratch, output.name), Writer(order, inputs, build, Path(scratch))
        turn = "encoding" if in_turn else f"encoding-{files.digest(inputs, writer.main_type)}"
        with files.locked(paths.WORK / "locks" / f"{turn}.lock"):
            written = sharing.collect(order, inputs, file) or writer.write(fast)
            sharing.offer(file, written)
        checker = replace(build, threads=1) if in_turn else build
        content: Description = {
            **manifest.lineage(origin),
            "checks": checked(GgufFile(file, build), GgufFile(base, build), written["types"], checker, origin),
            "type": order.quant,
            "inputs": inputs,
            "work": written["work"],
            "fallbacks": written["fallbacks"],
            "tensors": written["tensors"],
            **manifest.made_by("quantize", origin),
        }
        if variant:
            content["variant"] = variant
        manifest.hand_over(file, written["sha256"], output, content)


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
