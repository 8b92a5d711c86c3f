"""Drives llama.cpp's converter in this process: it plans the file, we correct the metadata, and then it writes."""

import importlib
import logging
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.llama import fetch
from ggufmake.source.vocabulary import CONTROL, USER_DEFINED, Vocabulary
from ggufmake.source.weights import main_type
from ggufmake.stages.convert.checks.tensors import is_finite, refuse_non_finite

TYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F32"}
FILE_TYPES = {"BF16": "MOSTLY_BF16", "F16": "MOSTLY_F16", "F32": "ALL_F32"}


def import_converter() -> tuple[Any, Any]:
    """The converter works only with the gguf package of its own tree, and a process can hold just one."""
    sys.path[:0] = [str(fetch.tree()), str(fetch.tree() / "gguf-py")]
    logging.basicConfig(level=logging.INFO)
    base, gguf = importlib.import_module("conversion.base"), importlib.import_module("gguf")
    # Guessing imports every family, and lets a stray file name a model for the converter to fetch.
    base.ModelBase.load_hparams_guess = staticmethod(lambda _: None)
    return base, gguf


def _pack_lists_whole(writer: Any, kinds: Any) -> None:
    """gguf-py packs a vocabulary one item at a time, which takes as long as a small model's tensors."""
    stock = writer._pack_val

    def pack(value: Any, kind: Any, add_vtype: bool, sub_type: Any = None) -> bytes:
        types = set(map(type, value)) if isinstance(value, list) and add_vtype and sub_type is None else None
        if types == {str}:
            body = b"".join([len(text).to_bytes(8, "little") + text for text in map(str.encode, value)])
        elif types in ({int}, {float}):
            body = struct.pack(f"<{len(value)}{'i' if types == {int} else 'f'}", *value)
        else:
            return stock(value, kind, add_vtype, sub_type)
        return struct.pack("<IIQ", kind, kinds.get_type(value[0]), len(value)) + body

    writer._pack_val = pack


@dataclass
class _Outgoing:
    """Stands in the writer's queue for one tensor, and checks its values on their way to the disk."""

    nbytes: int
    values: Callable[[], torch.Tensor]
    on_non_finite: Callable[[], None]
    progress: console.Progress

    def tofile(self, file: IO[bytes]) -> None:
        values = self.values().contiguous()
        if not is_finite(values):
            self.on_non_finite()
        file.write(values.reshape(-1).view(torch.uint8).numpy())
        self.progress.add(self.nbytes)


class Conversion:
    """A planned file. Its tensors are lazy: nothing is read from the weights until `write`."""

    def __init__(
        self,
        view: Path,
        weights: dict[str, torch.Tensor],
        vocabulary: Vocabulary,
        is_expendable: Callable[[str], bool],
        target: Path,
    ) -> None:
        self._base, self._gguf = import_converter()
        self._weights, self._vocabulary, self._is_expendable = weights, vocabulary, is_expendable
        self._name, self._target = view.name, target
        self._untouched: dict[str, torch.Tensor] = {}
        self._sources: dict[str, Any] = {}
        self.dropped: list[str] = []
        self.known_pre_tokenizer: str | None = None
        self.type = TYPES[main_type(weights)]
        try:
            self._model = self._plan(view)
        except Exception as error:
            logging.exception("the converter failed")
            raise UserError(
                f"llama.cpp's converter cannot handle {self._name}: {type(error).__name__}: {error}",
                "Check that config.json describes these weights, and that the source has no stray tensors.",
            ) from None

    def _plan(self, view: Path) -> Any:
        base = self._base
        hparams = _in_both_spellings(base.ModelBase.load_hparams(view, is_mistral_format=False))
        architecture = base.get_model_architecture(hparams, base.ModelType.TEXT)
        stock = importlib.import_module("conversion").get_model_class(architecture)
        file_type = self._gguf.LlamaFileType[FILE_TYPES[self.type]]
        model = self._specialised(stock)(view, file_type, self._target, hparams=hparams, model_name=self._name)
        # The converter's BF16 rounding is slow NumPy. `write` narrows with torch, to the same bits.
        narrow, self._gguf.quants.quantize = self._gguf.quants.quantize, self._deferred
        self._narrow = narrow
        self._wide: dict[int, Any] = {}
        model.prepare_tensors()
        model.prepare_metadata(vocab_only=False)
        self._fields = model.gguf_writer.kv_data[0]
        _complete_parameters(model)
        return model

    def _deferred(self, data: Any, kind: Any) -> Any:
        narrowed = self._narrow(data, kind)
        if kind.name == "BF16":
            self._wide[id(narrowed)] = data
        return narrowed

    def _specialised(self, stock: Any) -> Any:
        outer, base, gguf, vocabulary = self, self._base, self._gguf, self._vocabulary

        class Specialised(stock):
            model_arch = stock.model_arch

            def index_local_tensors(self, prefix: str) -> dict[str, Callable[[], Any]]:
                loaders = {}
                for name, stored in outer._weights.items():
                    # Vectors are written as F32, and Gemma's 1 + weight would round in F16.
                    tensor = stored.float() if stored.ndim == 1 and stored.dtype == torch.float16 else stored
                    kept = self.filter_tensors((name, lambda tensor=tensor: base.LazyTorchTensor.from_eager(tensor)))
                    self._source_tensor_names[name] = kept[0] if kept else None
                    if kept:
                        loaders[kept[0]] = kept[1]
                        outer._sources[kept[0]] = tensor
                return loaders

            def modify_tensors(self, data: Any, name: str, block: int | None) -> Iterator[tuple[str, Any]]:
                try:
                    results = list(super().modify_tensors(data, name, block))
                except ValueError as error:
                    if "Can not map tensor" not in str(error) or not outer._is_expendable(name):
                        raise
                    outer.dropped.append(name)
                    return
                source = outer._sources.get(name)
                for new_name, result in results:
                    if new_name == "token_embd.weight" and result.shape[0] < data.shape[0] == len(vocabulary.tokens):
                        result = data  # Gemma 3 cuts off the spare rows, which our vocabulary has fillers for
                    # Same object, and never evaluated since it was made from the source: nothing has changed it.
                    pristine = result is data and source is not None and getattr(data, "_data", 0) is None
                    if pristine and getattr(data._args[0], "_data", None) is source:
                        outer._untouched[new_name] = source
                    yield new_name, result

            def tensor_force_quant(self, name: str, new_name: str, block: int | None, dimensions: int) -> Any:
                forced = super().tensor_force_quant(name, new_name, block, dimensions)
                own = TYPES.get(getattr(outer._sources.get(name), "dtype", None), outer.type)
                if forced is False and own != outer.type and not self._tensor_requires_f32(new_name, block, dimensions):
                    return gguf.GGMLQuantizationType[own]
                return forced

            def get_vocab_base(self) -> tuple[list[str], list[int], str]:
                types = [
                    CONTROL if kind == USER_DEFINED and self.does_token_look_special(token) else kind
                    for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
                ]
                return list(vocabulary.tokens), types, self.get_vocab_base_pre(None)

            def get_vocab_base_pre(self, _: object) -> str:
                encoder = SimpleNamespace(encode=lambda text: vocabulary.tokenizer.encode(text).ids)
                try:
                    outer.known_pre_tokenizer = super().get_vocab_base_pre(encoder)
                except NotImplementedError:
                    return "default"  # a placeholder: the token check chooses by evidence
                return str(outer.known_pre_tokenizer)

            def _set_vocab_sentencepiece(self, *arguments: Any) -> None:
                if vocabulary.is_byte_level:  # tokenizer.model is a leftover
                    self._set_vocab_gpt2()
                elif (self.dir_model / "tokenizer.model").exists():
                    super()._set_vocab_sentencepiece(*arguments)
                else:
                    self._set_vocab_llama_hf()

            def _set_vocab_llama_hf(self) -> None:
                # The converter's own gives every token the same score, which loses the order of the merges.
                if not vocabulary.is_sentencepiece:
                    raise FileNotFoundError("not a SentencePiece vocabulary")
                self.gguf_writer.add_tokenizer_model("llama")
                self.gguf_writer.add_tokenizer_pre("default")
                gguf.SpecialVocab(self.dir_model, n_vocab=len(vocabulary.tokens)).add_to_gguf(self.gguf_writer)

            def set_vocab(self) -> None:
                try:
                    super().set_vocab()
                except Exception:
                    if not (vocabulary.is_byte_level or vocabulary.is_sentencepiece):
                        raise
                    logging.exception("this family's own vocabulary code failed, so the general one is used")
                    self._set_vocab_gpt2() if vocabulary.is_byte_level else self._set_vocab_llama_hf()

        return Specialised

    def get(self, key: str) -> Any:
        return self._fields[key].value if key in self._fields else None

    def names(self, prefix: str) -> list[str]:
        return [key for key in self._fields if key.startswith(prefix)]

    def has_tensor(self, name: str) -> bool:
        return name in self._model.gguf_writer.tensors[0]

    def set(self, key: str, value: bool | int | str | bytes | list[Any] | None) -> None:
        kinds = self._gguf.GGUFValueType
        if value is None:
            self._fields.pop(key, None)
        else:
            kind = {bool: kinds.BOOL, int: kinds.UINT32, str: kinds.STRING}.get(type(value), kinds.ARRAY)
            self._fields[key] = self._gguf.GGUFValue(value, kind)

    def _write_head(self, writer: Any, path: Path) -> None:
        _pack_lists_whole(writer, self._gguf.GGUFValueType)
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()

    def write_metadata(self, path: Path) -> None:
        """A file with no tensors, which llama.cpp loads as a tokenizer."""
        writer = self._gguf.GGUFWriter(path, self._model.gguf_writer.arch)
        writer.kv_data[0] = dict(self._fields)
        self._write_head(writer, path)
        writer.close()

    def write(self) -> int:
        """Writes the file, and returns its number of tensors."""
        writer = self._model.gguf_writer
        queue = writer.tensors[0]
        progress = console.Progress(f"Converting {self._name}", sum(entry.nbytes for entry in queue.values()))
        for name, entry in queue.items():
            self._enqueue(name, entry, progress)
        self._wide.clear()
        self._write_head(writer, self._target)
        writer.write_tensors_to_file()
        writer.close()
        return len(queue)

    def _enqueue(self, name: str, entry: Any, progress: console.Progress) -> None:
        lazy, source, wide = entry.tensor, self._untouched.get(name), self._wide.get(id(entry.tensor))
        if isinstance(lazy, self._gguf.LazyChunkedTensor):
            return

        def values() -> torch.Tensor:
            if source is not None and TYPES.get(source.dtype) == entry.dtype.name and source.nbytes == entry.nbytes:
                return source
            eager = torch.from_numpy(self._gguf.LazyNumpyTensor.to_eager(lazy if wide is None else wide))
            return eager if wide is None else eager.to(torch.bfloat16)

        entry.tensor = _Outgoing(entry.nbytes, values, lambda: refuse_non_finite(self._weights, name), progress)


def _in_both_spellings(hparams: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 moved the rope settings into one table, and some of the converter's families have not followed."""
    for config in (hparams, hparams.get("text_config") or {}):
        rope = config.get("rope_parameters") or {}
        aliases = {"rope_theta": "rope_theta", "rotary_pct": "partial_rotary_factor"}
        for old, new in (aliases | {"partial_rotary_factor": "partial_rotary_factor"}).items():
            if config.get(old) is None and rope.get(new) is not None:
                config[old] = rope[new]
    if "n_positions" in hparams:  # GPT-2's n_ctx is an older name, which transformers no longer reads or writes
        hparams["n_ctx"] = hparams["n_positions"]
    return hparams


def _complete_parameters(model: Any) -> None:
    """Adds what some families leave out or take for granted."""
    writer, fields = model.gguf_writer, model.gguf_writer.kv_data[0]
    if (rope_base := model.rope_parameters.get("rope_theta")) and f"{writer.arch}.rope.freq_base" not in fields:
        writer.add_rope_freq_base(rope_base)  # llama.cpp would assume 10000
    if writer.arch in ("gpt2", "phi2") and (
        width := model.hparams.get("intermediate_size") or model.hparams.get("n_inner")
    ):
        writer.add_feed_forward_length(width)
    if (model.dir_model / "modules.json").exists() and f"{writer.arch}.pooling_type" not in fields:
        model._try_set_pooling_type()
