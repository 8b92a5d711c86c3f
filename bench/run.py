"""Times ggufmake beside stock llama.cpp: `python bench/run.py [SECTION...] [--models small large]`."""

import argparse
import json
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from llvmlite import binding as llvm
from tabulate import tabulate

import encoders
import first_layers
import twin
from ggufmake import files, named_types, paths
from ggufmake.llama import pin
from ggufmake.llama.build import GGML_LIBRARY, Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.tree import PINNED
from stock import THREADS, Stock
from stopwatch import Cost, measure, time_until_logged

MODELS = {
    "small": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "large": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "six-layers": "./first-layers",  # of the large one
    "pythia": "EleutherAI/pythia-160m",
    "experts": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
LADDER = ["q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "q8_0"]
OTHER_TYPES = ["q4_0", "q8_0", "iq4_xs", "iq3_s", "f16"]
SNAKEMAKE = ["snakemake", "--snakefile", paths.WORKFLOW / "Snakefile"]

# Our encoders, as they are compiled for a CPU without AVX-512. Stock's searches are scalar on any.
ON_AVX2: list[str | Path] = ["env", "NUMBA_CPU_NAME=haswell", "NUMBA_CPU_FEATURES=+avx2,+fma,+f16c", "ggufmake"]

Row = tuple[str, Cost | None, Cost]


class Bench:
    """One model in a work folder of its own. Each section yields rows: the work, stock's cost, and ours."""

    def __init__(self, root: Path, stock: Stock, repeats: int, size: str) -> None:
        self._repeats = repeats
        self.size, self.folder, self.stock = size, root / size, stock
        self.base, self.scratch = self.folder / paths.BASE.format(model=size), self.folder / "stock.gguf"
        self._stock_results: dict[tuple[str, Path | None], tuple[Cost, str]] = {}
        if size == "six-layers" and not (self.folder / MODELS[size]).exists():
            first_layers.write(Bench(root, stock, repeats, "large").snapshot(), self.folder / MODELS[size], 6)
        self.configure()

    def snapshot(self) -> Path:
        self.ggufmake(self.target(paths.SNAPSHOT))
        return self.folder / files.read_json(self.folder / self.target(paths.SNAPSHOT))["folder"]

    def configure(self, imatrix: bool = False, tokens: int = 1024, **settings: object) -> None:
        self._imatrix = self.folder / self.target(paths.IMATRIX) if imatrix else None
        entry = {"source": MODELS[self.size], "calibration_tokens": tokens} | ({"imatrix": True} if imatrix else {})
        defaults = {"models": {self.size: entry}, "quants": ["q4_k_m"], "evaluation": {"effort": 0.1}}
        files.write_json(self.folder / "config.yaml", defaults | settings)

    def ggufmake(self, *arguments: str | Path) -> Cost:
        return measure(["ggufmake", *arguments], self.folder)

    def target(self, pattern: str, quant: str = "q4_k_m") -> str:
        return pattern.format(model=self.size, quant=quant)

    def quantized(self, quants: list[str], program: list[str | Path] | None = None) -> Cost:
        """From the unquantized file and any imatrix alone, with the page cache as warm as stock finds it."""
        needed = [paths.BASE, paths.IMATRIX] if self._imatrix else [paths.BASE]
        self.ggufmake(*map(self.target, needed), paths.LLAMA_CPP.format(part="quantize"))
        files.sha256(self.base)
        targets, costs = [self.target(paths.QUANT, quant) for quant in quants], []
        for _ in range(self._repeats):
            for file in self.base.parent.glob(f"{self.size}-*"):
                file.unlink()
            costs.append(measure([*(program or ["ggufmake"]), *targets], self.folder))
        print("  took", *(f"{cost.seconds:.1f}" for cost in costs), file=sys.stderr)
        return sorted(costs, key=lambda cost: cost.seconds)[self._repeats // 2]

    def beside_stock(self, quants: list[str], program: list[str | Path] | None = None) -> tuple[Cost, Cost]:
        ours, theirs = self.quantized(quants, program), Cost()
        for quant in quants:
            if (key := (quant, self._imatrix)) not in self._stock_results:
                cost = self.stock.quantize(self.base, self.scratch, quant, self._imatrix)
                self._stock_results[key] = cost, files.sha256(self.scratch)
                self.scratch.unlink()
            cost, expected = self._stock_results[key]
            if files.sha256(self.folder / self.target(paths.QUANT, quant)) != expected:
                sys.exit(f"{quant} differs from stock's bytes")
            theirs += cost
        return theirs, ours

    def _on_both_cpus(self, work: str, quants: list[str]) -> Iterator[Row]:
        yield work, *self.beside_stock(quants)
        if llvm.get_host_cpu_features().get("avx512f"):
            yield f"{work}, AVX2", *self.beside_stock(quants, ON_AVX2)

    def convert(self) -> Iterator[Row]:
        self.ggufmake(self.target(paths.BASE))
        log = self.folder / f"models/logs/{self.size}/convert.log"
        log.unlink()
        with ThreadPoolExecutor() as pool:
            written = pool.submit(time_until_logged, log, "The weights are written.")
            ours = self.ggufmake(self.target(paths.BASE), "--forcerun", "convert")
        theirs = self.stock.convert(self.snapshot(), self.scratch)
        self.scratch.unlink()
        yield "convert: the job up to the logit check", theirs, Cost(written.result(), ours.memory)
        yield "convert: the whole command", theirs, ours

    def quantize(self) -> Iterator[Row]:
        yield from self._on_both_cpus("q5_k_m", ["q5_k_m"])
        yield from self._on_both_cpus("q4_k_m", ["q4_k_m"])
        yield "q4_k_m through `snakemake`", *self.beside_stock(["q4_k_m"], SNAKEMAKE)

    def ladder(self) -> Iterator[Row]:
        yield from self._on_both_cpus("ten types", LADDER)

    def scaling(self) -> Iterator[Row]:
        """Ours alone, on one core, two, four and so on."""
        self.configure(imatrix=True)
        for cores in sorted({min(2**power, int(THREADS)) for power in range(9)}):
            program: list[str | Path] = ["ggufmake", "-j", str(cores)]
            yield f"24 types with -j {cores}", None, self.quantized(named_types.SETS["full"], program)
        self.configure()

    def full(self) -> Iterator[Row]:
        self.configure(imatrix=True)
        yield from self._on_both_cpus("24 types from one imatrix", named_types.SETS["full"])
        self.configure()

    def weighted(self) -> Iterator[Row]:
        yield from self._on_both_cpus("q4_k_m", ["q4_k_m"])
        self.configure(imatrix=True)
        yield from self._on_both_cpus("q4_k_m with an imatrix", ["q4_k_m"])
        self.configure()

    def imatrix(self) -> Iterator[Row]:
        """At the default length. Stock only reads the text, which ours has to write as well."""
        self.configure(imatrix=True, tokens=16384)
        self.ggufmake(self.target(paths.BASE), *(paths.LLAMA_CPP.format(part=part) for part in ("imatrix", "quantize")))
        ours = self.ggufmake(self.target(paths.IMATRIX), "--forcerun", "corpus", "imatrix")
        corpus = self.folder / self.target(paths.CORPUS)
        theirs = self.stock.run("llama-imatrix", "-m", self.base, "-f", corpus, "-o", self.scratch, "--parse-special")
        self.scratch.unlink()
        yield "the default imatrix with its text", theirs, ours
        self.configure()

    def types(self) -> Iterator[Row]:
        """The types that gain least, beside the same command with the encoders off."""
        for quant in OTHER_TYPES if self.size == "small" else OTHER_TYPES[:2]:
            theirs, ours = self.beside_stock([quant])
            yield quant, theirs, ours
            self.configure(fast_encoders=False)
            yield f"{quant} with `fast_encoders: false`", theirs, self.quantized([quant])
            self.configure()

    def inspect(self) -> Iterator[Row]:
        yield "make q4_k_m", None, self.quantized(["q4_k_m"])
        yield "its stats", None, self.ggufmake(self.target(paths.STATS))
        yield "its smoke test", None, self.ggufmake(self.target(paths.SMOKE))
        self.ggufmake()
        yield "a run with nothing to do", None, self.ggufmake()
        yield "the same through `snakemake`", None, measure(SNAKEMAKE, self.folder)

    def measuring(self) -> Iterator[Row]:
        """The steps behind a report. Stock's tools read the same text, at the same length."""
        text = self.folder / "text.txt"
        shutil.copyfile(PINNED.folder / "docs" / "build.md", text)
        self.configure(evaluation={"effort": 0.25, "texts": {"text": str(text)}})
        self.ggufmake(self.target(paths.SUMMARY), paths.LLAMA_CPP.format(part="bench"))
        shutil.rmtree(self.folder / paths.ROOT / "evaluation", ignore_errors=True)
        file = self.folder / self.target(paths.QUANT)
        logits = ["--kl-divergence-base", self.scratch, "--chunks", "2"]
        theirs = self.stock.run("llama-perplexity", "-m", self.base, "-f", text, *logits)
        theirs += self.stock.run("llama-perplexity", "-m", file, "--kl-divergence", *logits)
        self.scratch.unlink()
        yield "reference and KL on 1024 tokens", theirs, self.ggufmake(self.target(paths.EVALUATION))
        theirs = self.stock.run("llama-bench", "-m", file, "-p", "128", "-n", "32", "-r", "3")
        yield "timing with llama-bench", theirs, self.ggufmake(self.target(paths.SPEED), "--forcerun", "speed")
        yield "the report's page", None, self.ggufmake(self.target(paths.REPORT))
        limit = str(file.stat().st_size + 1000)
        yield "pick, of a file that is built", None, self.ggufmake("pick", self.size, "--size", limit)
        self.configure()

    def shipping(self) -> Iterator[Row]:
        self.ggufmake(self.target(paths.SUMMARY), paths.LLAMA_CPP.format(part="split"))
        file, checksums = self.folder / self.target(paths.QUANT), self.target(paths.PUBLISH_CHECKSUMS)
        yield "verify", measure(["sha256sum", file], self.folder), self.ggufmake("verify", file)
        yield "status", None, self.ggufmake("status")
        if (self.folder / self.target(paths.REPORT)).exists():  # or publishing would first bring it up to date
            self.ggufmake(self.target(paths.REPORT))
        yield "publish folder", None, self.ggufmake(checksums)
        megabytes = file.stat().st_size // 2_000_000
        self.configure(split_size=f"{megabytes}MB")
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            split = [self.stock.program("llama-gguf-split"), "--split-max-size", f"{megabytes}M", file, "part"]
            yield "the same, split and checked", measure(split, Path(scratch)), self.ggufmake(checksums)
        self.configure()
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            yield "rebuild in an empty folder", None, measure(["ggufmake", "rebuild", file], Path(scratch))
        yield "clean", None, self.ggufmake("clean")


def cold_build(root: Path) -> Iterator[Row]:
    """Every part that a first quantized file needs, the template renderer of the checks included."""
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        Path(scratch, "cache").mkdir()
        Path(scratch, "cache", pin.package().name).symlink_to(pin.package())
        parts = [paths.LLAMA_CPP.format(part=part) for part in ("library", "template", "quantize")]
        ours = measure(["ggufmake", *parts], Path(scratch), GGUFMAKE_CACHE=f"{scratch}/cache")
    yield "cold llama.cpp build", Stock(root / "stock").build_from_cold(), ours


def dry_run(root: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        models = {f"model-{number}": f"owner/model-{number}" for number in range(50)}
        Path(scratch, "config.yaml").write_text(json.dumps({"models": models, "quants": LADDER}))
        yield (
            "dry run of 50 models by 10 types",
            None,
            measure(["ggufmake", "--dry-run"], Path(scratch), HF_HUB_OFFLINE="1"),
        )


def race_encoders(bench: Bench) -> None:
    bench.ggufmake(bench.target(paths.BASE))
    library = bench.stock.program("llama-quantize").with_name(GGML_LIBRARY)
    rows = GgufFile(bench.base, Build()).data("blk.7.ffn_down.weight")
    weights = np.resize(Ggml(Build()).dequantize("bf16", rows), (512, 2048))
    print(encoders.table(encoders.measure(library, weights)), flush=True)


def main() -> None:
    plain = ["convert", "quantize", "ladder", "types", "imatrix", "inspect", "measuring", "shipping"]
    per_model = dict.fromkeys(plain, ("small", "large"))
    per_model |= {"full": ("pythia", "six-layers"), "scaling": ("six-layers",), "weighted": ("experts",)}
    once = {"build": cold_build, "dry-run": dry_run}
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [*once, "encoders", *per_model]
    parser.add_argument("sections", nargs="*", help=f"by default {', '.join(usual)}; twin needs 45 GB more")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="by default, those that suit each section")
    # A virtual machine can take ten times as long to touch fresh memory, which is much of our time.
    parser.add_argument("--repeats", type=int, default=3, help="of our quantizing; the median counts")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="it needs 40 GB")
    options = parser.parse_args()
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    root, table = options.folder.absolute(), []
    root.mkdir(exist_ok=True)
    bench = cache(partial(Bench, root, Stock(root / "stock"), options.repeats))

    def record(model: str, rows: Iterator[Row]) -> None:
        for work, theirs, ours in rows:
            ratio = f"{theirs.seconds / ours.seconds:.1f}x" if theirs else ""
            by_cpu = f"{theirs.cpu / ours.cpu:.1f}x" if theirs and ours.cpu else ""
            table.append([model, work, str(theirs or ""), str(ours), ratio, by_cpu])
            print(*table[-1], sep=" | ", file=sys.stderr, flush=True)

    for section in options.sections or usual:
        if section in once:
            record("", once[section](root))
        elif section == "encoders":
            race_encoders(bench((options.models or ["large"])[-1]))
        elif section == "twin":
            print(twin.table(root), flush=True)
        elif section in per_model:
            for size in options.models or per_model[section]:
                record(size, getattr(bench(size), section)())
        else:
            parser.error(f"there is no section {section}")
    headers = ["model", "work", "stock", "ggufmake", "ratio", "ratio of CPU time"]
    print(f"\nOn {THREADS} cores:\n\n{tabulate(table, headers, 'github')}")


if __name__ == "__main__":
    main()
