"""Runs an embedding model or a reranker, and gives it its texts as llama-server does."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufmake.console import Progress
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.runtime import Model, finite

# The tensors that turn a pair of texts into a score.
SCORING_HEAD = ("cls.weight", "cls.output.weight")


def reranks(build: Build, model: Model, path: Path) -> bool:
    """The stock converter gives most rerankers no pooling type, so only their tensors tell."""
    pooling = model.metadata(f"{model.metadata('general.architecture')}.pooling_type")
    if pooling:
        return int(pooling) == int(build.llama.LLAMA_POOLING_TYPE_RANK)
    return model.embeds and any(name in SCORING_HEAD for name in GgufFile(path, build).tensors)


class Retriever(Model):
    """A `simulated` one can only tokenize."""

    def __init__(self, build: Build, path: Path, *, simulated: bool = False, for_generation: bool = False) -> None:
        super().__init__(build, path, simulated=simulated, for_generation=for_generation)
        self.reranks = reranks(build, self, path)

    def question(self, query: str, document: str) -> str:
        """The prompt of a reranker that has a template. Others give an empty one."""
        parts = {"{query}": query, "{document}": document}
        template = self.metadata("tokenizer.chat_template.rerank") or ""
        return re.sub("{query}|{document}", lambda found: parts[found[0]], template)

    def pair(self, query: str, document: str) -> list[int]:
        """The tokens from which a reranker says how well the document answers the query."""
        if question := self.question(query, document):
            return self.tokenize(question)
        api, vocab = self._api, self._vocab
        separator = api.llama_vocab_sep(vocab)
        end = [self.eos if self.eos >= 0 else separator] * api.llama_vocab_get_add_eos(vocab)
        between = end + [separator] * api.llama_vocab_get_add_sep(vocab)
        first, second = (self.tokenize(text, parse_special=False) for text in (query, document))
        return [self.bos] * self.adds_bos + first + between + second + end

    def pooled(self, texts: Sequence[Sequence[int]], progress: Progress) -> NDArray[np.float32]:
        """A row for each text: its embedding or, from a reranker, the one score of its pair."""
        api, length = self._api, max(map(len, texts))
        pooling = int(self.metadata(f"{self.metadata('general.architecture')}.pooling_type") or 0)
        pooling = api.LLAMA_POOLING_TYPE_RANK if self.reranks else pooling or api.LLAMA_POOLING_TYPE_MEAN
        rows = np.empty((len(texts), 1 if self.reranks else api.llama_model_n_embd_out(self._model)), np.float32)
        with self._context(length, length, pooling_type=pooling) as context:
            for row, tokens in zip(rows, texts, strict=True):
                api.llama_memory_clear(api.llama_get_memory(context), False)  # a decoder would go on from the last
                self._decode(context, tokens, every_output=True)
                row[:] = np.ctypeslib.as_array(api.llama_get_embeddings_seq(context, 0), row.shape)
                progress.add()
        if not finite(rows):
            raise UserError("The model gives numbers that are not finite.", "Use a type with more bits.")
        return rows
