"""Breaks a right GGUF in one small way at a time, and sees which of the changes `ggufmake check` catches."""

import os
import random
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import families
import stages
from ggufmake.commands.vetting import blame, sources, vet
from ggufmake.errors import UserError
from ggufmake.llama import gguf_metadata, isolation, template
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_metadata import ARRAY, ARRAY_HEAD, NUMBER_FORMATS, STRING, Field
from ggufmake.llama.runtime import Model
from ggufmake.llama.whole_gguf import WholeGguf

OTHER_WORDS = {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.model": "t5", "rope.scaling.type": "linear"}
TEXT_TOKENS = 300


def field(kind, value, item_kind=None):
    if kind == ARRAY:
        return Field(kind, ARRAY_HEAD.pack(item_kind, len(value)) + b"".join(field(item_kind, v).raw for v in value))
    return Field.of(value) if kind == STRING else Field(kind, struct.pack(f"<{NUMBER_FORMATS[kind]}", value))


def with_keys(original, target, changes):
    """Each change is a Field, a value of the key's present type, or None to leave the key out."""
    gguf = WholeGguf(original, Build())
    fields = dict(gguf.fields)
    for key, value in changes.items():
        if value is None or isinstance(value, Field):
            fields[key] = value
        else:
            old = fields[key]
            fields[key] = field(old.kind, value, ARRAY_HEAD.unpack_from(old.raw)[0] if old.kind == ARRAY else None)
    gguf.copy(target, {key: value for key, value in fields.items() if value})
    return target


def with_weights(original, target, changes):
    """Each change is the new bytes of a tensor."""
    content, tensors = bytearray(original.read_bytes()), WholeGguf(original, Build()).tensors
    for name, data in changes.items():
        content[tensors[name].offset : tensors[name].offset + tensors[name].size] = data.tobytes()
    target.write_bytes(content)
    return target


def _other_values(key, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [value * 2, value * 1.1]
    if isinstance(value, int):
        return [value + 1, value // 2] if not key.endswith("_token_id") else [400]
    if isinstance(value, str):
        return [next((word for end, word in OTHER_WORDS.items() if key.endswith(end)), f"{value} ")]
    if key.endswith("token_type"):
        return [[*value[:400], 3, *value[401:]]]
    first, second = (300, 400) if len(value) > 400 else (0, len(value) - 1)
    swapped = list(value)
    swapped[first], swapped[second] = value[second], value[first]
    return [swapped]


def of_keys(gguf):
    for key, stored in gguf.fields.items():
        for value in [*_other_values(key, stored.value), None]:
            yield f"{key} = {gguf_metadata.shown(value, 20)}", with_keys, {key: value}


def of_tensors(gguf):
    """One tensor of each kind: scaled, with two rows or values exchanged, and exchanged with the next layer's."""
    for name in {name.split(".", 2)[-1] if "blk" in name else name: name for name in reversed(gguf.tensors)}.values():
        values = gguf.data(name).view(np.float32)
        yield f"{name} times 1.05", with_weights, {name: values * np.float32(1.05)}
        swapped = values.copy().reshape(-1, values.shape[1] if len(values) > 1 else 1)
        swapped[[1, -1]] = swapped[[-1, 1]]
        yield f"{name} with two rows exchanged", with_weights, {name: swapped}
        if (other := name.replace("blk.0.", "blk.1.")) != name and other in gguf.tensors:
            yield f"{name} exchanged with {other}", with_weights, {name: gguf.data(other), other: gguf.data(name)}


def behaviour(file):
    """All that a user could see of a file, found without any of ggufmake's checks."""

    def observe():
        with Model(Build(), file) as model:
            numbers = range(model.vocab_size)
            pieces = [model.piece(number, special=False) for number in numbers]
            texts = [*families.UNSEEN, *(piece.decode(errors="ignore") for piece in pieces)]
            chat = template.render(Build(), model, [{"role": "user", "content": "Hi"}])
            outputs = model.outputs(random.Random(0).choices(numbers, k=TEXT_TOKENS))
            ids = [model.tokenize(text, add_special=True) for text in [*texts, chat]]
            return pieces, ids, chat, [model.stops(number) for number in numbers], outputs.tobytes()

    try:
        return isolation.call(observe)
    except UserError:
        return None


def finding(file, source, names_keys=True):
    """What `ggufmake check` does, without starting Python again."""

    def run():
        if not names_keys:  # that takes most of the time
            blame.of_failures = lambda *_: ({}, False)
        isolation.prepare()
        gguf = WholeGguf(file, Build())
        gguf.require_model()
        with tempfile.TemporaryDirectory() as scratch:
            return vet.vet(gguf, sources.find(gguf, source and str(source), None, Build().tree), Build(), Path(scratch))

    return stages.forked(run)


@dataclass(frozen=True)
class Outcome:
    change: str
    alters: bool
    failed: set[str]


def study(built, every=1):
    """The outcome of each change to a float32 file, or of one in `every`."""
    os.environ["GGML_NO_BACKTRACE"] = "1"
    gguf, mutant = WholeGguf(built.gguf, Build()), built.folder / "mutant.gguf"
    right = behaviour(built.gguf)
    assert right
    for change, write, changes in [*of_keys(gguf), *of_tensors(gguf)][::every]:
        write(built.gguf, mutant, changes)
        try:
            checks = finding(mutant, built.source, names_keys=False).verdict["checks"]
            failed = {name for name, check in checks.items() if check["result"] == "failed"}
        except UserError:
            failed = {"loading"}
        yield Outcome(change, behaviour(mutant) != right, failed)
