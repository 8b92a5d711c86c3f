"""Stage: makes a q8_0 projector with llama-quantize, and measures how far it is from the unquantized one."""

import tempfile
from pathlib import Path

from ggufmake import files, manifest
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.multimodal import MultimodalModel
from ggufmake.llama.quantizer import Quantizer
from ggufmake.manifest import Check, Description
from ggufmake.stages.projector import embeddings, samples


def _distance(small: MultimodalModel, whole: MultimodalModel, sense: str, width: int) -> float:
    medium = next(iter(samples.for_checking(sense, whole.sample_rate).values()))
    tiles = embeddings.some_tiles(whole.count_tiles(medium))
    return embeddings.difference(small.embed(medium, width, tiles), whole.embed(medium, width, tiles))


def run(projector: Path, base: Path, build: Build, output: Path) -> None:
    origin, found = manifest.read(projector), Check(result="passed")
    widths = {sense: check["dimensions"] for sense, check in origin["checks"].items() if "dimensions" in check}
    with tempfile.TemporaryDirectory() as scratch:
        Quantizer(build, "q8_0").write(projector, file := Path(scratch, output.name), lambda _: None)
        with MultimodalModel(build, base, file) as small, MultimodalModel(build, base, projector) as whole:
            distances = [_distance(small, whole, sense, width) for sense, width in widths.items()]
        if distances:
            if max(distances) == float("inf"):
                raise UserError(f"{output.name} gives embeddings that are not finite.", f"Use {projector.name}.")
            found["difference"] = round(max(distances), 5)
            found["limits"] = [f"its embeddings differ from its parent's by {max(distances):.1%}"]
        content: Description = {
            **manifest.lineage(origin),
            "type": manifest.SMALL_PROJECTOR,
            "inputs": {"unquantized": {"file": projector.name, "sha256": origin["sha256"]}},
            "checks": origin["checks"] | {"quantized": found},
            **manifest.made_by("quantize_projector", origin),
        }
        manifest.hand_over(file, files.sha256(file), output, content)
