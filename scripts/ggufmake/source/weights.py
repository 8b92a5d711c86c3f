"""A snapshot's tensors, mapped from disk and never executed."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from ggufmake.errors import UserError
from ggufmake.source.snapshot import Snapshot

Value = TypeVar("Value")
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?)\.weight$")
HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is damaged, or its pickle holds more than tensors. ggufmake never runs a model's code.",
            "Fetch it again, or use a copy of the model in safetensors.",
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged or cut short ({error}).", "Fetch it again.") from None


def _load(path: Path) -> dict[str, Any]:
    import torch

    with _reading(path):
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            return {name: file.get_tensor(name) for name in sorted(file.keys())}
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: value.detach() for name, value in content.items() if isinstance(value, torch.Tensor)}


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _load(path).items()}
    with _reading(path), safe_open(path, "numpy") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in sorted(file.keys())}


def _gather(snapshot: Snapshot, read: Callable[[Path], dict[str, Value]]) -> dict[str, Value]:
    found: dict[str, Value] = {}
    index = snapshot.json("model.safetensors.index.json") or snapshot.json("pytorch_model.bin.index.json")
    for shard in snapshot.weights:
        for name, value in read(snapshot.path(shard)).items():
            owner = index.get("weight_map", {}).get(name)
            if name in found and owner not in snapshot.weights:
                raise UserError(f"The tensor {name} is in {shard} and in another shard.", "Remove the leftover one.")
            if name not in found or owner == shard:
                found[name] = value
    return found


def tensors(snapshot: Snapshot) -> dict[str, Any]:
    return _gather(snapshot, _load)


def embedding_rows(snapshot: Snapshot) -> int:
    """The real size of the vocabulary, which config.json often gets wrong."""
    shapes = _gather(snapshot, _shapes)
    for pattern in (EMBEDDING, HEAD):
        for name, shape in shapes.items():
            if len(shape) == 2 and pattern.search(name) and not re.search("vision|visual|audio", name):
                return shape[0]
    raise UserError(f"The weights of {snapshot.source} have no token embedding tensor.", "Fetch the whole model.")
