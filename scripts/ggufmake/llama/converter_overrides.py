"""All that we replace inside llama.cpp's converter. tests/test_contracts.py proves that each still applies."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from ggufmake.llama import converter_settings
from ggufmake.llama.tokens import TokenList

FILE_TYPES = {
    torch.bfloat16: "MOSTLY_BF16",
    torch.float16: "MOSTLY_F16",
    torch.float32: "ALL_F32",
    torch.float64: "ALL_F32",
}
UNMAPPED_TENSOR = "Can not map tensor"


@dataclass
class Exchange:
    """What the overrides are given, and then what they have seen. `untouched` goes by the GGUF's names."""

    weights: dict[str, torch.Tensor]
    vocabulary: TokenList
    is_expendable: Callable[[str], bool]
    answers_yes_or_no: bool = False
    has_dense_layers: bool = False
    stored: dict[str, torch.Tensor] = field(default_factory=dict)
    untouched: dict[str, torch.Tensor] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    known_pre_tokenizer: str | None = None


def forbid_guessing(base: Any) -> None:
    """To guess a missing config imports every family, and lets a stray file name a model for the converter to fetch."""
    base.ModelBase.load_hparams_guess = staticmethod(lambda _: None)


def supply_weights(base: Any, exchange: Exchange) -> None:
    """The converter gets our repaired and merged tensors, and never opens the source's files.

    This replaces the base class's method, so that each family's own still runs around it.
    """

    def index_tensors(model: Any, remote_hf_model_id: None = None) -> dict[str, Callable[[], Any]]:
        loaders = {}
        for stored_name, stored in exchange.weights.items():
            name = converter_settings.tensor_name(model.hparams, stored_name)
            # Vectors are written as F32, and Gemma's 1 + weight would round in F16.
            tensor = stored.float() if stored.ndim == 1 and stored.dtype == torch.float16 else stored
            if kept := model.filter_tensors((name, lambda tensor=tensor: base.LazyTorchTensor.from_eager(tensor))):
                loaders[kept[0]], exchange.stored[kept[0]] = kept[1], tensor
        return loaders

    base.ModelBase.index_tensors = index_tensors


def _is_only_widened(lazy: Any, stored: Any) -> bool:
    """Whether the converter's only plan for a bfloat16 tensor is to widen it to float32, and to round it back.

    To write such a tensor as it is saves a third of a conversion's time. In a tree whose lazy tensors are built
    differently, none is recognised, and the converter does all the work.
    """
    operand = next(iter(getattr(lazy, "_args", ())), None)
    is_pending = getattr(lazy, "_data", True) is None  # a change in place would have evaluated it
    return is_pending and getattr(stored, "dtype", None) is torch.bfloat16 and getattr(operand, "_data", None) is stored


def specialised(family: Any, gguf: Any, exchange: Exchange) -> Any:
    """One of the converter's classes, with our vocabulary, and with each tensor kept at the precision that it has."""
    vocabulary = exchange.vocabulary

    class Specialised(family):
        model_arch = family.model_arch
        ftype: Any
        # Qwen's classes count on MTP layers, which a fine-tune usually drops.
        if hasattr(family, "opt_num_mtp_layers") and not any("mtp." in name for name in exchange.weights):
            no_mtp = True

        if hasattr(family, "_is_qwen3_reranker"):

            def _is_qwen3_reranker(self) -> bool:
                return exchange.answers_yes_or_no or bool(super()._is_qwen3_reranker())

        def modify_tensors(self, data: Any, name: str, block: int | None) -> Iterator[tuple[str, Any]]:
            try:
                results = list(super().modify_tensors(data, name, block))
            except ValueError as error:
                if UNMAPPED_TENSOR not in str(error) or not exchange.is_expendable(name):
                    raise
                exchange.dropped.append(name)
                return
            # The converter chooses each result's type from `ftype` while it is being handed that result.
            of_file, stored = self.ftype, exchange.stored.get(name)
            if own := FILE_TYPES.get(getattr(stored, "dtype", None)):
                self.ftype = gguf.LlamaFileType[own]
            for new_name, result in results:
                if new_name == "token_embd.weight" and result.shape[0] < data.shape[0] == len(vocabulary.tokens):
                    result = data  # Gemma 3 cuts off the spare rows, which our vocabulary has fillers for
                if result is data and _is_only_widened(data, stored):
                    exchange.untouched[new_name] = stored
                yield new_name, result
            self.ftype = of_file

        def get_vocab_base(self) -> tuple[list[str], list[int], str]:
            return list(vocabulary.tokens), list(vocabulary.types), self.get_vocab_base_pre(None)

        def get_vocab_base_pre(self, _: object) -> str:
            encoder = SimpleNamespace(encode=lambda text: vocabulary.tokenizer.encode(text).ids)
            try:
                exchange.known_pre_tokenizer = super().get_vocab_base_pre(encoder)
            except NotImplementedError:
                return "default"  # a placeholder: the token check chooses by evidence
            return str(exchange.known_pre_tokenizer)

        def _set_vocab_sentencepiece(self, *arguments: Any) -> None:
            if vocabulary.is_byte_level:  # tokenizer.model is a leftover
                self._set_vocab_gpt2()
            elif (self.dir_model / "tokenizer.model").exists():
                super()._set_vocab_sentencepiece(*arguments)
            else:
                self._set_vocab_llama_hf()

        def _set_vocab_llama_hf(self) -> None:
            # The converter's own gives every token the same score, which loses the order of the merges.
            if not (vocabulary.is_sentencepiece or vocabulary.is_unigram):
                raise FileNotFoundError("not a SentencePiece vocabulary")
            self.gguf_writer.add_tokenizer_model("t5" if vocabulary.is_unigram else "llama")
            self.gguf_writer.add_tokenizer_pre("default")
            gguf.SpecialVocab(self.dir_model, n_vocab=len(vocabulary.tokens)).add_to_gguf(self.gguf_writer)

        def set_vocab(self) -> None:
            try:
                super().set_vocab()
            except Exception:
                if not (vocabulary.is_byte_level or vocabulary.is_sentencepiece or vocabulary.is_unigram):
                    raise
                logging.exception("this family's own vocabulary code failed, so the general one is used")
                self._set_vocab_gpt2() if vocabulary.is_byte_level else self._set_vocab_llama_hf()

    return Specialised
