"""A snapshot's tensors, mapped from disk and never executed."""

import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
lazy import torch

from ggufmake.errors import UserError
from ggufmake.source.snapshot import Snapshot

ALIGNMENT = 64
EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?|^shared|llm\.embed)\.weight$"
)
HEAD = re.compile(r"(^|\.)(lm_head|embed_out|unembed)\.weight$")
# What torch.compile, DDP, FSDP and gradient checkpointing leave in the names.
WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is damaged, or its pickle holds more than tensors. ggufmake never runs a model's code.",
            "Fetch it again, or use a copy of the model in safetensors.",
        ) from None
    except Exception as error:  # the unpickler fails in any way on damaged bytes
        raise UserError(f"{path} is damaged or cut short ({error}).", "Fetch it again.") from None


def _is_before_zip(path: Path) -> bool:
    """Such a file begins with torch's own number, as a pickle."""
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def read(path: Path) -> dict[str, Any]:
    if path.suffix != ".safetensors" and _is_before_zip(path):
        raise UserError(
            f"{path} is in the format of PyTorch 1.5 and earlier, which torch can no longer read without running it.",
            "Use a copy in safetensors. If you trust it, torch.load it with weights_only=False, and torch.save it.",
        )
    with _reading(path):
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            return {name: file.get_tensor(name) for name in sorted(file.keys())}
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        # A trainer's checkpoint keeps the weights one level down.
        content = next((content[key] for key in ("state_dict", "model", "module") if key in content), content)
        return {name: value.detach() for name, value in content.items() if isinstance(value, torch.Tensor)}


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in read(path).items()}
    with _reading(path), safe_open(path, "numpy") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in sorted(file.keys())}


def _gather[PerTensor](snapshot: Snapshot, read_shard: Callable[[Path], dict[str, PerTensor]]) -> dict[str, PerTensor]:
    found: dict[str, PerTensor] = {}
    for shard in snapshot.weights:
        for name, value in read_shard(snapshot.path(shard)).items():
            if name not in found or _owner(snapshot, name, shard) == shard:
                found[name] = value
    return {WRAPPERS.sub("", name): value for name, value in found.items()}


def _owner(snapshot: Snapshot, name: str, shard: str) -> str:
    """The shard that the index names for a tensor that is in two."""
    stem = "model.safetensors" if shard.endswith(".safetensors") else "pytorch_model.bin"
    owner = snapshot.json(f"{stem}.index.json").get("weight_map", {}).get(name)
    if owner not in snapshot.weights:
        raise UserError(f"The tensor {name} is in {shard} and in another shard.", "Remove the leftover one.")
    return str(owner)


def tensors(snapshot: Snapshot) -> dict[str, Any]:
    return _gather(snapshot, read)


def on_disk(tensors: Iterable[tuple[str, Any]], path: Path) -> dict[str, Any]:
    """The same tensors, mapped from a new file, so that they take no memory. A process may map only so many files."""
    places = {}
    with path.open("wb") as file:
        for name, tensor in tensors:
            places[name] = slice(file.tell(), file.tell() + tensor.nbytes), tensor.dtype, tensor.shape
            file.write(tensor.contiguous().view(torch.uint8).numpy().data)
            file.write(bytes(-file.tell() % ALIGNMENT))
    mapped = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    return {name: mapped[place].view(dtype).view(shape) for name, (place, dtype, shape) in places.items()}


def plain_name(name: str) -> str:
    """The name of an adapter's tensor without the wrappers that peft puts around a module."""
    return re.sub(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save|default)\.|\.default$", "", name)


def main_type(weights: dict[str, Any]) -> Any:
    """The torch type that most of the weights have."""
    sizes: Counter[Any] = Counter()
    for tensor in weights.values():
        if tensor.is_floating_point():
            sizes[tensor.dtype] += tensor.numel()
    return sizes.most_common(1)[0][0]


def own_head(weights: dict[str, Any]) -> str | None:
    """The name of an output matrix that is no copy of the embedding, whatever the config says of tying them."""
    head = next(filter(HEAD.search, weights), None)
    embeddings = [tensor for name, tensor in weights.items() if EMBEDDING.search(name)]
    is_copy = head and any(weights[head].to(each.dtype).equal(each) for each in embeddings)
    return None if is_copy else head


def embedding_rows(snapshot: Snapshot, adapter: Snapshot | None) -> int:
    """The real size of the vocabulary, which config.json often gets wrong. An adapter may bring a larger embedding."""
    brought = {plain_name(name): shape for name, shape in _gather(adapter, _shapes).items()} if adapter else {}
    shapes = {name: shape for name, shape in brought.items() if EMBEDDING.search(name)} or _gather(snapshot, _shapes)
    for pattern in (EMBEDDING, HEAD):
        for name, shape in shapes.items():
            if len(shape) == 2 and pattern.search(name) and not re.search("vision|visual|audio", name):
                return shape[0]
    raise UserError(f"The weights of {snapshot.source} have no token embedding tensor.", "Fetch the whole model.")


def is_finite(tensor: Any) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(bool(bound.isfinite()) for bound in tensor.aminmax())  # NaN wins both, in one fast pass
