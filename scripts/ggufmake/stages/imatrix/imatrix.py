"""Stage: measures which weights matter, and records what the measurement missed."""

from pathlib import Path

from ggufmake import console, files, manifest, paths
from ggufmake.llama import activations, calibrator
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.measurements import Corpus, ImatrixReport
from ggufmake.stages.imatrix import coverage, gathered

SHOWN_GAPS = 5


def _record(build: Build, base: Path, imatrix: Path, corpus: Corpus | None, path: Path) -> ImatrixReport:
    found = coverage.examine(build, base, imatrix)
    if gaps := coverage.describe(found):
        console.say(
            f"{imatrix.name}: its text never reached {len(gaps)} of {found['tensors']} tensors, or some of their "
            f"experts, which will be quantized without its guidance. A longer or more varied text may reach them. "
            f"{Path(paths.IMATRIX).parent / path.name} lists them all.\n  " + "\n  ".join(gaps[:SHOWN_GAPS])
        )
    return {"file": imatrix.name, "sha256": files.sha256(imatrix), "corpus": corpus, **found}


def run(base: Path, corpus: Path, build: Build, output: Path, record: Path) -> None:
    """Take what was gathered while the model wrote the corpus, or else run llama-imatrix over it."""
    origin = manifest.read(base)
    with Model(build, base, simulated=True) as model:
        model.require_plain_decoder("measure")
        tokens, context, embeds = len(model.tokenize(corpus.read_bytes().decode())), model.context_length, model.embeds
    if tensors := gathered.load(corpus, origin["sha256"]):
        activations.write_imatrix(build, tensors, corpus.name, tokens, output)
    else:
        calibrator.calibrate(build, base, corpus, tokens, context, embeds, output)
    source: Corpus = {"file": corpus.name, "sha256": files.sha256(corpus), "tokens": tokens}
    files.write_json(record, _record(build, base, output, source, record))


def inspect(base: Path, imatrix: Path, build: Build, record: Path) -> None:
    """Check a ready-made importance matrix against the model."""
    files.write_json(record, _record(build, base, imatrix, None, record))
