"""What `--repair` can change in a file: its keys, and the few numbers that describe its rope."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ggufmake.llama.gguf_file import LONG_ROPE, ROPE_FACTORS, SHORT_ROPE
from ggufmake.llama.gguf_metadata import ARRAY, Field
from ggufmake.llama.tokens import PREFIX
from ggufmake.llama.whole_gguf import WholeGguf

ROPE_TENSORS = (ROPE_FACTORS, LONG_ROPE, SHORT_ROPE)
PER_TOKEN = (PREFIX + "tokens", PREFIX + "token_type", PREFIX + "scores")


@dataclass(frozen=True)
class Vector:
    raw: bytes

    @property
    def value(self) -> list[float]:
        return list(np.frombuffer(self.raw, np.float32).tolist())


Settings = dict[str, Field | Vector]


def of_file(gguf: WholeGguf) -> Settings:
    ropes = [name for name in ROPE_TENSORS if name in gguf.tensors and gguf.tensors[name].type == "f32"]
    return {**gguf.fields, **{name: Vector(gguf.data(name).tobytes()) for name in ropes}}


def fields(settings: Settings) -> dict[str, Field]:
    return {key: each for key, each in settings.items() if isinstance(each, Field)}


def vectors(settings: Settings) -> dict[str, bytes]:
    return {key: each.raw for key, each in settings.items() if isinstance(each, Vector)}


def for_rows(wanted: Settings, rows: int) -> Settings:
    """Without the spare tokens that a file has no rows for."""
    lists = {key: each for key in PER_TOKEN if isinstance(each := wanted.get(key), Field) and each.kind == ARRAY}
    return wanted | {key: each.shortened(rows) for key, each in lists.items() if len(each.value) > rows}


def is_of_tokenizer(key: str) -> bool:
    """llama.cpp takes some of a tokenizer's rules from the model's name."""
    return key.startswith("tokenizer.") or key == "general.name"


def _is_same(one: Any, other: Any) -> bool:
    """Converters differ in the widths of their numbers, and in the last bit of those that they compute."""
    if one == other:
        return True
    are_floats = all(isinstance(each[0] if isinstance(each, list) and each else each, float) for each in (one, other))
    return are_floats and np.shape(one) == np.shape(other) and np.allclose(one, other, rtol=1e-5, atol=0)


def differing(found: Settings, wanted: Settings) -> list[str]:
    """The keys that could change what the model does."""
    architecture = found["general.architecture"].value
    is_same_family = architecture == wanted["general.architecture"].value
    return [
        key
        for key in sorted(found.keys() | wanted.keys())
        if is_of_tokenizer(key) or (is_same_family and (key.startswith(f"{architecture}.") or key in ROPE_TENSORS))
        if key not in found or key not in wanted or not _is_same(found[key].value, wanted[key].value)
    ]


def corrected(found: Settings, wanted: Settings, keys: list[str]) -> Settings:
    merged = found | {key: wanted[key] for key in keys if key in wanted}
    return {key: each for key, each in merged.items() if key in wanted or key not in keys}
