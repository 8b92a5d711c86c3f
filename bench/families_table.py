"""Builds a tiny model of every class in the converter's tables, with ggufmake and with stock, for docs/families.md."""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import torch
import transformers
from tabulate import tabulate

import shrunken
import stages
from ggufmake.errors import UserError
from ggufmake.llama import abilities, converter
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.llama.tree import PINNED
from ggufmake.stages.convert.checks import logits

TABLES = {"text": abilities.TEXT_MODELS, "projector": abilities.PROJECTORS}
PAGE, MARK = Path(__file__).parent.parent / "docs" / "families.md", "<!-- `make families` writes the rest. -->"
PROVED, RIGHT = "proved", "right"
TOKENS, STOCK_TOLERANCE, PATIENCE = list(range(5, 53)), 0.02, 90


@dataclass
class Outcome:
    name: str
    text: str
    projector: str = ""
    stock: str = ""


def attempt(function, log: Path) -> tuple[object, str]:
    """Its result, or else the cause of its failure. It runs in a child, which llama.cpp may abort."""

    def quietly():
        signal.alarm(PATIENCE)
        os.environ["GGML_NO_BACKTRACE"] = "1"
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        return function()

    try:
        return stages.forked(quietly), ""
    except UserError as error:
        cause = str(error).splitlines()[0]
    except AssertionError as error:
        log.write_text(text := f"{log.read_text(errors='replace')}\n{error}")
        aborts = re.findall(r"\.c(?:pp)?:\d+: (.+)", text) if "the process died" in str(error) else []
        last = [line for line in str(error).splitlines() if re.match(r"[\w.]+(Error|Exception)\b", line)]
        cause = f"llama.cpp aborts: {aborts[-1]}" if aborts else (last or str(error).splitlines())[-1]
    return None, re.sub(r"/\S*/", "", cause).replace("|", "/")[:170]


def make(source: Path, name: str):
    """Saves the model, and returns its logits or hidden states."""
    model, tokens = shrunken.save(source, name), torch.tensor([TOKENS])
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            return model(tokens, decoder_input_ids=tokens)[0][0].numpy()
        return (model(tokens, use_cache=False).logits if model.can_generate() else model.base_model(tokens)[0])[
            0
        ].numpy()


def with_stock(source: Path, expected) -> str:
    """Stock would refuse our small tokenizers, so it writes none. Only 48 tokens are compared."""
    base, gguf = converter.import_converter(PINNED)
    hparams = base.ModelBase.load_hparams(source, False)
    family = importlib.import_module("conversion").get_model_class(
        base.get_model_architecture(hparams, base.ModelType.TEXT)
    )
    model = family(source, gguf.LlamaFileType.ALL_F32, file := source.with_name("stock.gguf"))
    model = getattr(model, "impl", model)

    def no_vocabulary():
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_token_type_count(model.hparams.get("type_vocab_size", 1))
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

    model.set_vocab = no_vocabulary
    model.write()
    with Model(Build(), file) as loaded:
        found = logits.difference(loaded.outputs(TOKENS), expected)
    return RIGHT if found < STOCK_TOLERANCE else f"{found:.0%} off"


def survey(name: str, keep: Path | None) -> Outcome:
    has = {part: name in abilities.architectures(PINNED, table) for part, table in TABLES.items()}
    with suppress(Exception):  # once, for all the children, of which the first reports a failure
        getattr(transformers, name)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (keep or Path(scratch)) / name).mkdir(parents=True)
        source, log = folder / "source", folder / "log"
        expected, cause = attempt(partial(make, source, name), log)
        if cause:
            return Outcome(name, *(f"not tried: {cause}" * has[part] for part in TABLES))

        def ours(text_only: bool) -> str:
            built = stages.Built(source, folder / f"built-{text_only}")
            _, cause = attempt(partial(built.run_stages, text_only=text_only), log)
            is_made = (built.gguf if text_only else built.projector).exists()
            return PROVED if is_made else f"refused: {cause or 'the default config has no such part'}"

        text, projector = ours(text_only=True), ours(text_only=False) if has["projector"] else ""
        stock, cause = attempt(partial(with_stock, source, expected), log)
        return Outcome(name, text if has["text"] else "", projector, "fails" if cause else str(stock))


def page(outcomes: list[Outcome], absent: list[str]) -> str:
    parts = []
    for part in TABLES:
        results = {each.name: getattr(each, part) for each in outcomes if getattr(each, part)}
        stock = {each.name: each.stock for each in outcomes}
        proved = [name for name, result in results.items() if result == PROVED]
        names = ", ".join(name + "*" * (part == "text" and stock[name] != RIGHT) for name in proved).replace("*", "†")
        others = [[name, result, stock[name]] for name, result in results.items() if result != PROVED]
        columns = ["class", "ggufmake", "stock"][: 3 if part == "text" else 2]
        table = tabulate([row[: len(columns)] for row in others], columns, "github")
        parts += [
            f"## {part.capitalize()}: {len(proved)} of {len(results)} classes proved",
            f"{names}.",
            re.sub(r" +\|", " |", re.sub("-{4,}", "---", table)),
        ]
    parts += ["## Not tried", f"transformers has no class by these {len(absent)} names: {', '.join(absent)}."]
    return "\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *parts]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="try only these classes, and leave the page alone")
    parser.add_argument("--keep", type=Path, help="a new folder in which the models and logs stay")
    options = parser.parse_args()
    for part in ("library", "template", "multimodal"):
        Build(threads=os.cpu_count() or 1).bin(part)
    listed = sorted({name for table in TABLES.values() for name in abilities.architectures(PINNED, table)})
    known, outcomes = sorted({*listed} & {*dir(transformers)}), []
    with tempfile.TemporaryDirectory() as scratch:  # the children inherit what this imports
        make(Path(scratch), "LlamaForCausalLM")
        transformers.AutoModel.from_pretrained(scratch)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for outcome in pool.map(partial(survey, keep=options.keep), options.names or known):
            print(json.dumps(asdict(outcome)), flush=True)
            outcomes.append(outcome)
    if not options.names:
        PAGE.write_text(page(outcomes, [name for name in listed if name not in known]))


if __name__ == "__main__":
    main()
