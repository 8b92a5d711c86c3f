"""Drives llama.cpp's converter in this process: it plans the file, we correct the metadata, and then it writes."""

import copy
import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.llama import config_spellings, converter_overrides, converter_settings
from ggufmake.llama.converter_overrides import FILE_TYPES, Exchange
from ggufmake.llama.tree import Tree

TORCH_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Sees each tensor's name and values on their way to the disk.
Inspector = Callable[[str, torch.Tensor], None]


def import_converter(tree: Tree) -> tuple[Any, Any]:
    """The converter works only with the gguf package of its own tree, and a process can hold just one."""
    if str(tree.folder) not in sys.path:
        sys.path[:0] = [str(tree.folder), str(tree.folder / "gguf-py")]
    logging.basicConfig(level=logging.INFO)
    try:
        base, gguf = importlib.import_module("conversion.base"), importlib.import_module("gguf")
    except ImportError as error:
        raise tree.unfamiliar(f"its converter cannot be imported ({error})") from None
    converter_overrides.forbid_guessing(base)
    return base, gguf


def dequantized(tree: Tree, settings: dict[str, Any], stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What the converter makes of these tensors of a source with this quantization_config."""
    base, _ = import_converter(tree)
    model = object.__new__(base.ModelBase)  # it needs none of a family's state
    vars(model).update(hparams={"quantization_config": settings}, lazy=False, _is_nvfp4=False, _fp8_as_q8=False)
    model.model_tensors = {name: partial(torch.as_tensor, tensor) for name, tensor in stored.items()}
    model.dequant_model()
    return {name: load() for name, load in model.model_tensors.items()}


@dataclass
class _Outgoing:
    """Stands in the writer's queue for one tensor."""

    nbytes: int
    tofile: Callable[[IO[bytes]], None]


class Conversion:
    """A planned file. Its tensors are lazy: nothing is read from the weights until `write`."""

    def __init__(
        self, tree: Tree, view: Path, exchange: Exchange, main_type: torch.dtype, of_projector: bool = False
    ) -> None:
        self._base, self._gguf = import_converter(tree)
        self._name, self._exchange, self._of_projector = view.name, exchange, of_projector
        self.type = FILE_TYPES[main_type].partition("_")[2].lower()
        try:
            self._model = self._plan(view, self._gguf.LlamaFileType[FILE_TYPES[main_type]])
        except Exception as error:
            logging.exception("the converter failed")
            raise UserError(
                f"llama.cpp's converter cannot handle {self._name}: {type(error).__name__}: {error}",
                "Check that config.json describes these weights, and that the source has no stray tensors.",
            ) from None
        self._fields = self._model.gguf_writer.kv_data[0]
        self.dropped, self.known_pre_tokenizer = exchange.dropped, exchange.known_pre_tokenizer

    def _plan(self, view: Path, file_type: Any) -> Any:
        base = self._base
        hparams = config_spellings.in_both_spellings(base.ModelBase.load_hparams(view, is_mistral_format=False))
        kind = base.ModelType.MMPROJ if self._of_projector else base.ModelType.TEXT
        architecture = base.get_model_architecture(hparams, kind)
        family = importlib.import_module("conversion").get_model_class(architecture, self._of_projector)
        converter_overrides.supply_weights(base, self._exchange)

        def instance(family: Any) -> Any:
            ours = converter_overrides.specialised(family, self._gguf, self._exchange)
            options: dict[str, object] = {"hparams": copy.deepcopy(hparams), "model_name": self._name}
            options |= {"sentence_transformers_dense_modules": True} if self._exchange.has_dense_layers else {}
            return ours(view, file_type, view / "unused.gguf", **options)

        model = instance(family)
        if inner := getattr(model, "impl", None):  # some classes only choose another, which then does the work
            model = instance(type(inner))
        if self._of_projector:
            config_spellings.complete_preprocessor(model.preprocessor_config)
        model.prepare_tensors()
        model.prepare_metadata(vocab_only=False)
        if not self._of_projector:
            converter_settings.complete_parameters(model)
        return model

    def get(self, key: str) -> Any:
        return self._fields[key].value if key in self._fields else None

    def names(self, prefix: str) -> list[str]:
        return [key for key in self._fields if key.startswith(prefix)]

    @property
    def tensor_names(self) -> list[str]:
        return list(self._model.gguf_writer.tensors[0])

    def has_tensor(self, name: str) -> bool:
        return name in self.tensor_names

    @property
    def architecture(self) -> str:
        return str(self._model.gguf_writer.arch)

    @property
    def embeds(self) -> bool:
        """Whether the model turns text into vectors, rather than into more text."""
        pooling, causal = (self.get(f"{self.architecture}.{key}") for key in ("pooling_type", "attention.causal"))
        return bool(pooling) or causal is False

    @property
    def has_encoder(self) -> bool:
        return self.embeds or self.get(f"{self.architecture}.decoder_start_token_id") is not None

    def add_tensor(self, name: str, values: torch.Tensor) -> None:
        """One that the converter has left out. It is written as it is."""
        kind = next(kind for kind, dtype in TORCH_TYPES.items() if dtype is values.dtype)
        data = values.contiguous().view(torch.uint8).numpy()
        self._model.gguf_writer.add_tensor(name, data, raw_dtype=self._gguf.GGMLQuantizationType[kind])

    def set(self, key: str, value: bool | int | float | str | bytes | list[Any] | None) -> None:
        kinds = self._gguf.GGUFValueType
        if value is None:
            self._fields.pop(key, None)
        else:
            kind = {bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32, str: kinds.STRING}.get(
                type(value), kinds.ARRAY
            )
            self._fields[key] = self._gguf.GGUFValue(value, kind)

    def write_metadata(self, path: Path) -> None:
        """A file with no tensors, which llama.cpp loads as a tokenizer."""
        writer = self._gguf.GGUFWriter(path, self._model.gguf_writer.arch)
        writer.kv_data[0] = dict(self._fields)
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.close()

    def write(self, target: Path, inspect: Inspector) -> int:
        """Writes the file, and returns its number of tensors."""
        writer = self._model.gguf_writer
        queue = writer.tensors[0]
        progress = console.Progress(f"Converting {self._name}", sum(entry.nbytes for entry in queue.values()))
        for name, entry in queue.items():
            self._enqueue(name, entry, inspect, progress)
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return len(queue)

    def _values(self, name: str, entry: Any) -> torch.Tensor:
        stored, dtype = self._exchange.untouched.get(name), TORCH_TYPES[entry.dtype.name]
        if stored is not None and stored.dtype is dtype:
            return stored.contiguous()
        return torch.from_numpy(np.ascontiguousarray(self._gguf.LazyNumpyTensor.to_eager(entry.tensor))).view(dtype)

    def _holds_floats(self, entry: Any) -> bool:
        return entry.dtype.name in TORCH_TYPES and isinstance(entry.tensor, np.ndarray | self._gguf.LazyNumpyTensor)

    def take_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """In place of `write`: each tensor of floats in turn, which is then forgotten."""
        queue = self._model.gguf_writer.tensors[0]
        for name in list(queue):
            if self._holds_floats(entry := queue.pop(name)):
                yield name, self._values(name, entry)

    def _enqueue(self, name: str, entry: Any, inspect: Inspector, progress: console.Progress) -> None:
        planned = copy.copy(entry)

        def tofile(file: IO[bytes]) -> None:
            inspect(name, values := self._values(name, planned))
            file.write(values.reshape(-1).view(torch.uint8).numpy())
            progress.add(entry.nbytes)

        if self._holds_floats(entry):
            entry.tensor = _Outgoing(entry.nbytes, tofile)
