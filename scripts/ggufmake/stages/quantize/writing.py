"""Writes quantized files. llama-quantize plans each, and gives its metadata.

If we can supply every tensor, we write the file ourselves, together with the model's other files. Otherwise we stage
a copy of the unquantized file, with what we can supply already at its planned type. llama-quantize passes those
tensors through untouched, and encodes the rest.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ggufmake import console, files
from ggufmake.errors import UserError
from ggufmake.llama import imatrix_file
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.gguf_header import Metadata
from ggufmake.llama.quantizer import Quantizer, TypePlan
from ggufmake.manifest import Inputs, VariantSettings
from ggufmake.stages.quantize import mtp, sharing, streaming
from ggufmake.stages.quantize.orders import Order
from ggufmake.stages.quantize.sharing import Written
from ggufmake.stages.quantize.streaming import Target
from ggufmake.stages.quantize.supply import ENCODED, REUSED, Supply

STAGED = "staged.gguf"


@dataclass(frozen=True)
class Planned:
    order: Order
    quantizer: Quantizer
    plan: TypePlan


class Writer:
    """Makes files in `folder`, from one unquantized file and imatrix."""

    def __init__(self, order: Order, inputs: Inputs, build: Build, folder: Path) -> None:
        self._order, self._inputs, self._build, self._folder = order, inputs, build, folder

    @cached_property
    def _source(self) -> GgufFile:
        return GgufFile(Path(self._order.base), self._build)

    @cached_property
    def _own(self) -> Planned:
        return self._planned(self._order)

    def _planned(self, order: Order) -> Planned:
        quantizer = Quantizer(self._build, order.quant, Path(order.imatrix) if order.imatrix else None)
        variant = order.variant or VariantSettings(start=order.quant, embeddings=None, output=None, pin={})
        planned = Planned(order, *quantizer.varied(variant, self._source))
        if pins := mtp.pins(planned.quantizer, planned.plan, self._source):
            return Planned(order, *quantizer.varied({**variant, "pin": pins | variant["pin"]}, self._source))
        return planned

    @property
    def main_type(self) -> str:
        """The type that most of the weights get."""
        weights = Counter[str]()
        for name, kind in self._own.plan.types.items():
            weights[kind] += self._source.tensors[name].weights
        return weights.most_common(1)[0][0]

    @cached_property
    def _supply(self) -> Supply | None:
        quantizer = self._own.quantizer
        library = quantizer.ggml_library()
        imatrix = imatrix_file.means(quantizer.imatrix, self._build) if quantizer.imatrix else {}
        if library is None or imatrix is None:
            return None
        siblings = sharing.Siblings(self._source.path, self._inputs, self._build)
        return Supply(self._source, self._build, library, imatrix, siblings)

    def _changed(self, planned: Planned) -> set[str]:
        return {name for name, kind in planned.plan.types.items() if kind != self._source.tensors[name].type}

    def _offered(self, planned: Planned) -> dict[str, str]:
        return self._supply.offered(planned.plan.types) if self._supply and not planned.plan.lacks_imatrix else {}

    def _whole_target(self, planned: Planned) -> Target | None:
        """None unless we can write all of the file."""
        if not (offered := self._offered(planned)) or offered.keys() != self._changed(planned):
            return None
        header = planned.quantizer.header(self._source, planned.plan)
        return Target(self._folder / planned.order.name, header, planned.plan.types) if header else None

    def _companion(self, order: Order) -> tuple[Planned, Target] | None:
        order.withdraw()
        try:
            target = self._whole_target(planned := self._planned(order))
        except UserError:  # its own job will say so
            return None
        return (planned, target) if target and list(target.types) == list(self._own.plan.types) else None

    def _written(self, planned: Planned, sha256: str, tensors: dict[str, str], work: Counter[str]) -> Written:
        supplied = {route: work[route] for route in (ENCODED, REUSED)}
        return {
            "inputs": self._inputs,
            "order": planned.order.digest,
            "sha256": sha256,
            "types": planned.plan.types,
            "fallbacks": planned.plan.fallbacks,
            "tensors": tensors,
            "work": supplied | {"left_to_llama_quantize": len(self._changed(planned)) - sum(supplied.values())},
        }

    def _write_together(self, supply: Supply, own: Target) -> None:
        """Fills every order that the same pass can."""
        with ThreadPoolExecutor(self._build.threads) as pool:
            others = [found for found in pool.map(self._companion, self._order.alike()) if found]
        label = f"Encoding {self._source.path.stem}" + (f" to {1 + len(others)} types" if others else "")
        streaming.write(supply, [own, *(target for _, target in others)], self._build.threads, label)
        for planned, target in others:
            if target.is_whole:
                target.path.replace(planned.order.ready)
                sharing.offer(planned.order.ready, self._written(planned, target.sha256, target.tensors, target.work))
            else:
                target.path.unlink()

    def _stage(self, supply: Supply) -> Target | None:
        """The staged copy, if there is anything to put in it."""
        while offered := self._offered(self._own):
            types = {name: offered.get(name, tensor.type) for name, tensor in self._source.tensors.items()}
            with Metadata(self._source.path, self._build) as metadata:
                header = metadata.header(replace(self._source.tensors[name], type=kind) for name, kind in types.items())
            staged = Target(self._folder / STAGED, header, types, final=False)
            streaming.write(supply, [staged], self._build.threads, f"Encoding {self._source.path.stem}")
            if staged.is_whole:
                return staged
        return None

    def write(self, fast: bool) -> Written:
        own, file = self._own, self._folder / self._order.name
        supply = self._supply if fast else None
        if supply and (target := self._whole_target(own)):
            self._write_together(supply, target)
            if target.is_whole:
                return self._written(own, target.sha256, target.tensors, target.work)
            file.unlink()
        staged = self._stage(supply) if supply else None
        left = [name for name, kind in own.plan.types.items() if not staged or kind != staged.types[name]]
        weights = {name: self._source.tensors[name].weights for name in self._changed(own).intersection(left)}
        progress = console.Progress(f"Quantizing {file.name}", sum(weights.values()))
        source = staged.path if staged else self._source.path
        own.quantizer.write(source, file, lambda name: progress.add(weights.get(name, 0)))
        (self._folder / STAGED).unlink(missing_ok=True)
        with ThreadPoolExecutor() as pool:
            sha256, tensors = pool.submit(files.sha256, file), sharing.entries(GgufFile(file, self._build))
        return self._written(own, sha256.result(), tensors, staged.work if staged else Counter())
