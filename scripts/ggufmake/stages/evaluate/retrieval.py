"""Judges an embedding model or a reranker: whether a file gives the unquantized one's numbers, and finds the same.

The inputs of an embedding model are its queries and then its documents. Those of a reranker are pairs, query by query.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufmake import console, files
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.retrieval import Retriever
from ggufmake.measurements import EvaluationText, RetrievalScore
from ggufmake.stages.evaluate import statistics
from ggufmake.text import searches, texts
from ggufmake.text.rows import Chat

QUERIES_AT_EFFORT_1, DOCUMENTS_AT_EFFORT_1 = 36, 256
SHORTLIST, TOP = 30, 10

Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Trial:
    about: EvaluationText
    inputs: list[list[int]]


def _plain_chat(chat: Chat) -> str:
    return "".join(f"{message['content']}\n" for message in chat)


def _inputs(model: Retriever, search: searches.Search) -> list[list[int]]:
    if model.reranks:
        lists = zip(search.queries, searches.shortlists(search, SHORTLIST), strict=True)
        inputs = [model.pair(query, document) for query, documents in lists for document in documents]
    else:
        everything = search.queries + search.documents
        inputs = [model.tokenize(text, add_special=True, parse_special=False) for text in everything]
    # A text past the context loses its end, but not the token that closes it. One with no tokens cannot be run.
    room = model.context_length or max(map(len, inputs))
    return [tokens[:-1][: room - 1] + (tokens[-1:] or [max(model.eos, 0)]) for tokens in inputs]


def compose(build: Build, base: Path, location: str, effort: float) -> dict[str, Any]:
    """From the start of the user's text or, with no location, from ggufmake's own sample."""
    queries = max(searches.FEWEST_QUERIES, round(QUERIES_AT_EFFORT_1 * effort))
    documents = max(searches.FEWEST_DOCUMENTS, round(DOCUMENTS_AT_EFFORT_1 * effort))
    start = range(4 * documents * searches.LONGEST_DOCUMENT)
    (text,) = texts.read(location or str(searches.SAMPLE), [start], _plain_chat)
    search = searches.cut(text, location, queries, documents)
    with Retriever(build, base, simulated=True) as model:
        inputs = _inputs(model, search)
    about: EvaluationText = {
        "source": texts.public_name(location) if location else None,
        "passages": len(search.documents),
        "queries": len(search.queries),
        "tokens": sum(map(len, inputs)),
        "digest": files.digest(inputs),
    }
    if model.reranks:
        about["shortlist"] = SHORTLIST
    return {"about": about, "queries": search.queries, "documents": search.documents, "inputs": inputs}


def load(passages: Path) -> Trial | None:
    """None for the passages of a model that writes text."""
    content = files.read_json(passages)
    return Trial(content["about"], content["inputs"]) if "inputs" in content else None


def outputs(build: Build, gguf: Path, trial: Trial, label: str, as_served: bool) -> Rows:
    with Retriever(build, gguf, for_generation=as_served) as model:
        return model.pooled(trial.inputs, console.Progress(label, len(trial.inputs)))


def _directions(rows: Rows) -> statistics.Values:
    wide = rows.astype(np.float64)
    return wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-30)


def _vectors_and_matches(rows: Rows, about: EvaluationText) -> tuple[statistics.Values, statistics.Values]:
    """The unit vectors that are compared, and how well each query matches each of its documents."""
    if "shortlist" in about:
        scores = rows.reshape(about["queries"], -1)
        # Adding one number to all of a query's scores changes no ranking, so it should not change the cosine.
        vectors = _directions(scores - scores.mean(axis=1, keepdims=True))
        return vectors, vectors
    vectors = _directions(rows)
    return vectors, vectors[: about["queries"]] @ vectors[about["queries"] :].T


def summarize(actual: Rows, expected: Rows, about: EvaluationText) -> RetrievalScore:
    (ours, our_matches), (theirs, their_matches) = (_vectors_and_matches(rows, about) for rows in (actual, expected))
    distance = np.square(ours - theirs).sum(axis=1) / 2  # 1 - cosine, and exactly 0 for equal vectors
    found, wanted = (np.argsort(-matches, axis=1, kind="stable")[:, :TOP] for matches in (our_matches, their_matches))
    shared = (found[:, :, None] == wanted[:, None, :]).sum(axis=(1, 2))
    return {
        "text": about,
        "cosine": statistics.mean(1 - distance),
        "lowest_cosine": float(1 - distance.max()),
        "top_ten_overlap": statistics.mean(shared / TOP),
        "same_top": statistics.mean((found[:, 0] == wanted[:, 0]).astype(np.float64)),
        "distance_by_run": statistics.means_of_runs(distance),
    }


def score(build: Build, gguf: Path, trial: Trial, reference: Path) -> RetrievalScore:
    actual, expected = outputs(build, gguf, trial, f"Evaluating {gguf.name}", True), np.fromfile(reference, "<f4")
    if actual.size != expected.size:
        raise UserError(
            f"{gguf.name} gives {actual.size} numbers, and the reference holds {expected.size}.",
            f"Compare only files of one model. If they are, delete {reference} and run the command again.",
        )
    return summarize(actual, expected.reshape(actual.shape), trial.about)
