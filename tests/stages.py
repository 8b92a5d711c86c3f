"""Runs the stages up to the unquantized GGUF without Snakemake, in forks of this process.

A fork has torch and transformers imported already, and keeps the converter's own gguf package to itself. It must
stay on one thread: OpenMP would wait for its parent's for ever.
"""

import json
import multiprocessing
import os
import sys
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.source.snapshot import Snapshot
from ggufmake.stages import adapter as adapter_stage
from ggufmake.stages import download, pad_vocab, smoke
from ggufmake.stages.convert import convert
from ggufmake.stages.projector import projector

SETTINGS = {"accept": [], "stop_tokens": None, "chat_template": None}


def forked(function):
    """Returns what the function does in a child, or raises its UserError."""
    Build().bin("library")
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        try:
            sender.send(("result", function()))
        except UserError as error:
            sender.send(("refusal", str(error)))
        except BaseException:
            sender.send(("crash", traceback.format_exc()))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        kind, value = receiver.recv()
    except EOFError:
        kind, value = "crash", "the process died"
    process.join()
    if kind == "refusal":
        raise UserError(*value.split("\n", 1))
    assert kind == "result", value
    return value


class Built:
    """The files that the stages make from a source folder."""

    def __init__(self, source, folder=None):
        self.source, self.folder = Path(source), folder or source.with_name(f"{source.name}-built")
        self.folder.mkdir(exist_ok=True)
        self.snapshot, self.vocab = self.folder / "snapshot.json", self.folder / "vocab.json"
        self.tokenizer, self.gguf = self.folder / "tokenizer.json", self.folder / "model.gguf"
        self.lora, self.projector = self.folder / "model-lora.gguf", self.folder / "mmproj-model.gguf"

    def run_stages(self, name="model", sabotage=None, adapter=None, merge=True, text_only=False, **settings):
        """`sabotage` runs first, to break something."""
        os.chdir(self.folder)
        if sabotage:
            sabotage()
        reference = "optional" if "logits" in settings.get("accept", []) else "built in"
        reference = "own code" if settings.get("trust_remote_code") else reference
        download.run(str(self.source), [], reference, text_only, Build(), self.snapshot)
        record = self.folder / "adapter.json"
        if adapter:
            download.adapter(str(adapter), [], record)
        merged, tokens = [record] if adapter and merge else [], (self.vocab, self.tokenizer)
        pad_vocab.run(self.snapshot, merged, *tokens)
        given = (name, self.snapshot, merged, *tokens, SETTINGS | settings, Build(threads=1))
        if Snapshot.read(self.snapshot).has_projector:
            projector.run(*given, self.projector)
        convert.run(*given, self.gguf)
        if adapter and not merge:
            adapter_stage.run(self.snapshot, record, *tokens, self.gguf, Build(threads=1), self.lora)

    def convert(self, *arguments, **settings):
        forked(partial(self.run_stages, *arguments, **settings))
        return self

    @property
    def manifest(self):
        return json.loads(self.gguf.with_suffix(".json").read_text())

    @property
    def checks(self):
        return self.manifest["checks"]

    @contextmanager
    def loaded(self, **options):
        with Model(Build(), self.gguf, **options) as model:
            yield model

    def smoke(self, *prompts):
        smoke.run(
            self.gguf,
            [self.projector] * self.projector.exists(),
            list(prompts),
            Build(threads=1),
            self.folder / "smoke.json",
        )
        return json.loads((self.folder / "smoke.json").read_text())


def build(source, **settings):
    """Converts a source that must pass every check."""
    built = Built(source).convert(**settings)
    results = {name: check["result"] for name, check in built.checks.items()}
    assert set(results.values()) <= {"passed", "none"}, results
    return built


def refusal(source, **settings):
    """The message for a source that must be refused, and must leave no GGUF."""
    built = Built(source)
    with pytest.raises(UserError) as caught:
        built.convert(**settings)
    assert not (built.gguf if settings.get("merge", True) else built.lora).exists()
    return str(caught.value)
