"""Proves that a reranker's GGUF scores a query and a document as the source does."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.llama.retrieval import Retriever
from ggufmake.manifest import Check
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.reference import Reference

QUERIES = ("How tall is the Eiffel Tower?", "what do pandas eat", "Who wrote Hamlet?")
DOCUMENTS = (
    "The Eiffel Tower is 330 metres tall, and was finished in 1889.",
    "Giant pandas feed almost entirely on bamboo.",
    "Shakespeare wrote Hamlet around 1600.",
    "Paris has many towers and churches.",
)
# As a share of the spread of the scores.
TOLERANCE = 0.02


def _scores(source: Any, pairs: list[Any], marks_segments: bool) -> NDArray[np.float32]:
    def score(pair: Any) -> float:
        segments = {"token_type_ids": torch.tensor([pair.type_ids])} if marks_segments else {}
        return float(source(torch.tensor([pair.ids]), **segments).logits[0, 0])

    with torch.no_grad():
        return np.array([score(pair) for pair in pairs], np.float32)


def _chances_of_yes(source: Reference, vocabulary: Vocabulary, prompt: str) -> float:
    tokens = vocabulary.encode(prompt)
    logits = source.outputs(tokens, embeds=False)[-1, [vocabulary.ids["yes"], vocabulary.ids["no"]]]
    return float(torch.from_numpy(logits).softmax(0)[0])


def _difference(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    return float(np.abs(actual - expected).max()) / max(float(np.ptp(expected)), 1e-20)


def check(model: Retriever, source: Reference, vocabulary: Vocabulary) -> Check:
    """Each side joins the two texts in its own way, so a wrong separator shows too."""
    texts = [(query, document) for query in QUERIES for document in DOCUMENTS]
    # The check of token ids has judged the rest, such as a Unigram's ties.
    alike = [pair for pair in texts if all(model.tokenize(text) == vocabulary.encode(text) for text in pair)]
    texts = alike if len(alike) >= len(DOCUMENTS) else texts
    pairs = [vocabulary.tokenizer.encode(*pair) for pair in texts]
    inputs = [model.pair(*pair) for pair in texts]
    actual = model.pooled(inputs, console.Progress("Checking the scores", len(inputs)))[:, 0]
    reference = source.model
    if reference.get_output_embeddings() is None:
        expected = _scores(reference, pairs, marks_segments=False)
    else:  # a language model, which is asked whether the document answers the query
        expected = np.array([_chances_of_yes(source, vocabulary, model.question(*pair)) for pair in texts], np.float32)
    measured = _difference(actual, expected)
    if not measured <= TOLERANCE:
        raise UserError(
            f"llama.cpp's scores differ from transformers' by {measured:.1%}, and {TOLERANCE:.0%} is the limit.",
            "llama.cpp does not have this reranker's head, or joins a query and a document otherwise. Choose another.",
        )
    limits = []
    if getattr(reference.config, "type_vocab_size", 1) > 1 and any(pairs[0].type_ids):
        gap = _difference(actual, _scores(reference, pairs, marks_segments=True))
        limits.append(
            "llama.cpp cannot mark the document as a second segment, as this model expects, "
            f"so on {len(pairs)} sample pairs its scores differ from the source's by up to {gap:.0%} of their range"
        )
    return {
        "compared": "scores",
        "texts": len(pairs),
        "difference": round(measured, 5),
        "tolerance": TOLERANCE,
        "limits": limits,
    }
