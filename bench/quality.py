"""Compares recipes with stock files of the same size, by llama-perplexity's KL divergence on texts that neither saw.

python bench/quality.py SOURCE --wikitext FILE
"""

import argparse
import gzip
import io
import os
import re
import statistics
import subprocess
import sysconfig
import time
from contextlib import redirect_stdout
from pathlib import Path

from tabulate import tabulate

from ggufmake import files, paths
from ggufmake.llama import bench
from ggufmake.llama.build import Build
from stopwatch import measure

BUILD = Build(threads=os.cpu_count() or 1)
JAPANESE = Path("/usr/share/debian-reference/debian-reference.ja.txt.gz")
MODULES = ("heapq", "calendar", "smtplib", "fractions", "zipfile", "tempfile", "pdb", "configparser")
EXCERPTS, EXCERPT_CHARACTERS = 8, {"wiki": 2400, "japanese": 400}
TIMING_SECONDS, FEWEST_PAIRS = 15, 6


def spread(text: str, characters: int) -> str:
    return "\n".join(text[len(text) * (2 * n + 1) // (2 * EXCERPTS) :][:characters] for n in range(EXCERPTS))


def write_texts(folder: Path, wikitext: Path, others: list[Path]) -> list[Path]:
    wiki = wikitext.read_text(encoding="utf-8")
    (folder / "calibration.txt").write_text(wiki[: len(wiki) // 2])
    lines = gzip.decompress(JAPANESE.read_bytes()).decode().splitlines()
    texts = {
        "wiki": wiki[len(wiki) // 2 :],
        "code": "".join(Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text()[:20000] for name in MODULES),
        "japanese": "\n".join(line.strip() for line in lines if len(re.findall("[ぁ-ん]", line)) > 5),
    }
    texts = {path.name: path.read_text(encoding="utf-8") for path in others} or texts
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(spread(text, EXCERPT_CHARACTERS.get(name, 2000)))
    return [folder / f"{name}.txt" for name in texts]


def run(part: str, *arguments: object) -> str:
    command = [BUILD.bin(part) / f"llama-{part}", *arguments, "--no-repack", "-t", BUILD.threads]
    return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, errors="replace")


def divergence(base: Path, file: Path, text: Path) -> float:
    logits = text.with_suffix(".logits")
    if not logits.exists():
        run("perplexity", "-m", base, "-f", text, "--kl-divergence-base", logits)
    result = text.with_name(f"{text.stem}-{files.read_json(paths.manifest_of(file))['sha256'][:16]}.kl")
    if not result.exists():
        # llama-perplexity exits without flushing its log, so its last lines can be lost.
        outputs = (run("perplexity", "-m", file, "--kl-divergence", "--kl-divergence-base", logits) for _ in range(5))
        result.write_text(next(output for output in outputs if "Mean    KLD" in output))
    return float(re.findall(r"Mean +KLD: +([\d.]+)", result.read_text())[0])


def relative_speed(ours: Path, theirs: Path) -> float:
    """A shared machine's speed drifts by more than the files differ, so only neighbouring runs are compared."""
    ratios, deadline = [], time.monotonic() + TIMING_SECONDS
    while len(ratios) < FEWEST_PAIRS or time.monotonic() < deadline:
        order = (theirs, ours) if len(ratios) % 2 else (ours, theirs)
        with redirect_stdout(io.StringIO()):
            speeds = {file: bench.measure(BUILD, file, 1, 32, 2)["generation"]["value"] for file in order}
        ratios.append(speeds[ours] / speeds[theirs])
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--wikitext", type=Path, required=True, help="the test split of WikiText-2, as plain text")
    parser.add_argument("--texts", type=Path, nargs="+", default=[], help="to judge on, in place of the usual three")
    parser.add_argument("--types", nargs="+", default=["q3_k_m", "q4_k_m", "q5_k_m"])
    parser.add_argument("--apart", nargs="+", default=[], help="types at whose size each gain is also measured alone")
    parser.add_argument("--chunks", type=int, default=-1, help="of 512 tokens, for the baseline's imatrix")
    parser.add_argument("--folder", type=Path, default=Path(".bench"))
    options = parser.parse_args()
    model = Path(options.source).name
    folder = options.folder.absolute() / f"quality-{model}"
    folder.mkdir(parents=True, exist_ok=True)
    texts = write_texts(folder, options.wikitext, options.texts)
    imatrix, recipes = folder / "wiki.imatrix.gguf", {}

    def make(pattern: str, quant: str = "") -> Path:
        entry = {"source": options.source, "imatrix": imatrix.name, "recipes": recipes}
        files.write_json(folder / "config.yaml", {"models": {model: entry}})
        target = pattern.format(model=model, quant=quant)
        print(f"{target}: {measure([Path(sysconfig.get_path('scripts'), 'ggufmake'), target], folder)}", flush=True)
        return folder / target

    base, rows = make(paths.BASE), []
    if not imatrix.exists():
        run(
            "imatrix",
            "-m",
            base,
            "-f",
            folder / "calibration.txt",
            "-o",
            imatrix,
            "--no-ppl",
            "--chunks",
            options.chunks,
        )
    for quant in options.types:
        stock = make(paths.QUANT, quant)
        theirs, size = [divergence(base, stock, text) for text in texts], stock.stat().st_size
        rows.append([quant, "stock", size / 1e6, *theirs])
        variants = {"both": {"size": size}}
        if quant in options.apart:
            variants |= {"types": {"size": size, "compensate": False}, "rounding": {"start": quant}}
        for variant, recipe in variants.items():
            recipes[f"{variant}_{quant}"] = recipe
            make(paths.SENSITIVITY)
            tuned = make(paths.QUANT, f"{variant}_{quant}")
            ratios = [divergence(base, tuned, text) / kl for text, kl in zip(texts, theirs, strict=True)]
            speed = relative_speed(tuned, stock)
            rows.append([quant, variant, tuned.stat().st_size / 1e6, *ratios, statistics.geometric_mean(ratios), speed])
            print(*rows[-2:], sep="\n", flush=True)
    headers = ["size of", "file", "MB", *(text.stem for text in texts), "mean", "speed"]
    print("\nStock's rows hold its KL divergence, and the others their ratios to stock.\n")
    print(tabulate(rows, headers, "github", ".4g"))
    print(f"\nGeometric mean: {statistics.geometric_mean(row[-2] for row in rows if row[1] == 'both'):.3f}")


if __name__ == "__main__":
    main()
