"""llama-quantize's command line and output."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ggufmake.errors import UserError
from ggufmake.llama.build import GGML_LIBRARY, Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.gguf_header import Metadata
from ggufmake.llama.whole_gguf import ALIGNMENT
from ggufmake.manifest import VariantSettings

TENSOR = re.compile(r"^\[ *\d+/ *\d+\] (\S+) +- \[.*?\], type = +(\w+), size = .*?(?:\((\w+)\))?$", re.MULTILINE)
FALLBACK = re.compile(r"warning: (\S+) +- ncols +(\d+) not divisible by +(\d+) \(required for type +(\w+)\)")
REASON = re.compile("failed|invalid|Missing")
BUFFER_OPTION = "--max-buffer-size"
LACKS_IMATRIX = "will require an imatrix"
# It refuses to make a tensor of these types without its entry in the imatrix: q2_K only in a Q2_K_S file.
MAY_NEED_IMATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "q2_K")
# The keys that it adds, none of which depends on the tensors.
ADDED_KEY = re.compile(r"general\.(quantization_version|file_type)|quantize\.imatrix\.\w+")


@dataclass(frozen=True)
class TypePlan:
    types: dict[str, str]
    fallbacks: dict[str, str]
    lacks_imatrix: bool = False


def pinned_types(names: list[str], pins: Mapping[str, str]) -> dict[str, str]:
    """The type of each tensor that a pin matches. Of two pins the first wins."""
    found: dict[str, str] = {}
    for pattern, kind in pins.items():
        matches = [name for name in names if any(fnmatchcase(name, pattern.lower() + end) for end in ("", ".weight"))]
        if not matches:
            raise UserError(
                f"The pin {pattern} matches no tensor that can be quantized.",
                f"Use * for any text. The names look like {', '.join(names[:2])} and {names[-1]}.",
            )
        found = dict.fromkeys(matches, kind) | found
    return found


@dataclass(frozen=True)
class Quantizer:
    build: Build
    quant: str
    imatrix: Path | None = None
    types: Mapping[str, str] | None = None  # must be complete: one override shifts the stock types of later layers
    embeddings: str | None = None
    output: str | None = None

    @staticmethod
    def changeable(build: Build, source: GgufFile) -> list[str]:
        """The tensors that llama-quantize quantizes."""
        planned = Quantizer(build, "q8_0").plan(source.path).types
        return [name for name, tensor in source.tensors.items() if planned[name] != tensor.type]

    def varied(self, variant: VariantSettings, source: GgufFile) -> tuple[Quantizer, TypePlan]:
        """The quantizer for a variant, and its plan. A tensor that no pin matches keeps the type that it had."""
        plain = replace(self, quant=variant["start"], embeddings=variant["embeddings"], output=variant["output"])
        start = plain.plan(source.path)
        if not variant["pin"]:
            return plain, start
        names = self.changeable(self.build, source)
        pinned = pinned_types(names, variant["pin"])
        types = {name: start.types[name] for name in names} | pinned
        quantizer = replace(self, quant=variant["start"], types=types)
        plan = quantizer.plan(source.path)
        if any(plan.types[name] != kind and name not in plan.fallbacks for name, kind in types.items()):
            remedy = "Start from a quantized type, such as q8_0, and pin the tensors that must stay larger."
            raise UserError(f"llama-quantize takes no pins with {variant['start']}.", remedy)
        inherited = {name: reason for name, reason in start.fallbacks.items() if name not in pinned}
        return quantizer, replace(plan, fallbacks=inherited | plan.fallbacks)

    def ggml_library(self) -> Path | None:
        """The library that does this program's arithmetic. A static build has none."""
        library = self.build.quantizer().with_name(GGML_LIBRARY)
        return library if library.exists() else None

    def plan(self, source: Path) -> TypePlan:
        output = self._run(["--dry-run", str(source), self.quant], lambda _: None)
        types = {name: planned or current for name, current, planned in TENSOR.findall(output)}
        if not types:
            raise self.build.tree.unfamiliar("llama-quantize's dry run lists no tensors in the usual form")
        fallbacks = {
            name: f"{wanted} needs a width that divides by {block}, and this one is {width}"
            for name, width, block, wanted in FALLBACK.findall(output)
        }
        return TypePlan(types, fallbacks, LACKS_IMATRIX in output)

    def header(self, source: GgufFile, plan: TypePlan) -> bytes | None:
        """The header that `write` would give, or None if this llama-quantize does something that we do not foresee.

        It writes a skeleton of the source, whose tensors are a few zeros each. We then put the real shapes back.
        """
        stubs = [replace(tensor, type="f32", shape=(ALIGNMENT // 4,)) for tensor in source.tensors.values()]
        with tempfile.TemporaryDirectory() as scratch, Metadata(source.path, self.build) as before:
            skeleton, result = Path(scratch, "skeleton"), Path(scratch, "result")
            skeleton.write_bytes(before.header(stubs) + bytes(ALIGNMENT * len(stubs)))
            try:
                self._run([str(skeleton), str(result), self.quant, "1"], lambda _: None, is_logged=False)
                names = list(GgufFile(result, self.build).tensors)
            except UserError:
                return None
            with Metadata(result, self.build) as after:
                if names != list(plan.types) or not all(map(ADDED_KEY.fullmatch, after.keys() - before.keys())):
                    return None
                return after.header(replace(source.tensors[name], type=kind) for name, kind in plan.types.items())

    def write(self, source: Path, target: Path, on_tensor: Callable[[str], None]) -> None:
        # Its default buffers grow with the largest tensor, to 8 GB. Their size does not change the bytes.
        buffers = [BUFFER_OPTION, "256"] if BUFFER_OPTION in self._usage() else []
        self._run([*buffers, str(source), str(target), self.quant, str(self.build.threads)], on_tensor)

    def _usage(self) -> str:
        return subprocess.run([self.build.quantizer(), "--help"], capture_output=True, text=True).stdout

    def _run(self, arguments: list[str], on_tensor: Callable[[str], None], is_logged: bool = True) -> str:
        named = {"--imatrix": self.imatrix, "--token-embedding-type": self.embeddings}
        named |= {"--output-tensor-type": self.output}
        overrides = [("--tensor-type", f"^{re.escape(name)}$={kind}") for name, kind in (self.types or {}).items()]
        options = [word for option, value in (*named.items(), *overrides) if value for word in (option, str(value))]
        command, lines = [str(self.build.quantizer()), *options, *arguments], []
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
        ) as process:
            for line in process.stderr or ():
                lines.append(line)
                if tensor := TENSOR.match(line):
                    on_tensor(tensor[1])
        output = "".join(lines)
        if is_logged:
            print(output, end="")
        if process.returncode:
            reasons = [line for line in lines if REASON.search(line)] or lines[-5:]
            full = "iostream error" in output or process.returncode == -signal.SIGXFSZ
            raise UserError(
                f"llama-quantize could not make {self.quant}:\n{''.join(reasons).strip()}",
                "The disk is full. Free some space and run the command again."
                if full
                else "Choose another type"
                + (", or an imatrix that was made from this model." if self.imatrix else ", or set `imatrix: true`."),
            )
        return output
