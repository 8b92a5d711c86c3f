"""Stage: takes an unquantized GGUF as the source. With no original to compare it with, few checks can be made."""

import tempfile
from pathlib import Path

import numpy as np

from ggufmake import manifest
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import FLOAT_TYPES
from ggufmake.llama.runtime import Model, finite
from ggufmake.llama.tokens import PREFIX
from ggufmake.llama.whole_gguf import WholeGguf
from ggufmake.manifest import Check, ConversionSettings, Description
from ggufmake.source.prequantized import USE_ORIGINAL
from ggufmake.source.snapshot import Snapshot

WITHOUT_A_SOURCE = ("token_ids", "chat_template", "special_tokens", "decoding", "logits", "positions")
NO_SOURCE = "the source is a GGUF, with no original to compare it with"


def _require_finite(given: WholeGguf, ggml: Ggml) -> None:
    for name, tensor in given.tensors.items():
        for rows in tensor.slabs() if tensor.type in FLOAT_TYPES else ():
            if not np.isfinite(ggml.dequantize(tensor.type, given.data(name)[rows])).all():
                raise UserError(f"The tensor {name} of {given.path} holds NaN or infinity.", "Use another file.")
        given.release(name)


def run(name: str, snapshot: Path, settings: ConversionSettings, build: Build, output: Path) -> None:
    """Copy the file, and join its parts if it is split."""
    source = Snapshot.load(snapshot)
    given = WholeGguf(source.path(source.weights[0]), build)
    given.require_model()
    if given.is_quantized:
        raise UserError(f"{source.source} is already quantized, mostly to {given.main_type}.", USE_ORIGINAL)
    _require_finite(given, Ggml(build))
    with tempfile.TemporaryDirectory() as scratch:
        given.copy(file := Path(scratch, given.path.name), given.fields)
        with manifest.sealing(file) as sha256, Model(build, file) as model:
            if not finite(model.outputs(model.tokenize("Hello there", add_special=True))):
                raise UserError(f"{source.source} gives logits that are not finite.", "Use another file.")
            slots = (given.value(f"{PREFIX}{role}_token_id") for role in ("eos", "eot", "eom"))
            stops = [model.token_text(number) for number in slots if number in range(model.vocab_size)]
        checks = {check: Check(result="not run", reason=NO_SOURCE) for check in WITHOUT_A_SOURCE}
        checks["special_tokens"]["stop_tokens"] = list(dict.fromkeys(stops))
        description: Description = {
            "model": name,
            "type": given.main_type,
            "source": source.provenance(),
            "llama_cpp": build.identity(),
            "packages": manifest.versions(),
            "settings": settings,
            "checks": checks | {"tensors": Check(result="passed", count=len(given.tensors))},
            **manifest.made_by("import_gguf"),
        }
        manifest.hand_over(file, sha256.result(), output, description)
