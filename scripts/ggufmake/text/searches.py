"""Cuts a text into the queries and documents on which an embedding model or a reranker is judged."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufmake.errors import UserError

SAMPLE = Path(__file__).with_name("search_sample.txt")
# In characters.
LONGEST_DOCUMENT, LONGEST_QUERY, OPENING = 500, 200, 60
# A top ten of fewer documents would be the same for any file.
FEWEST_DOCUMENTS, FEWEST_QUERIES = 30, 8
QUESTION_MARKS = ("?", "？", "؟")


@dataclass(frozen=True)
class Search:
    queries: list[str]
    documents: list[str]


def _spread(items: Sequence[str], most: int) -> list[str]:
    count = min(most, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def cut(text: str, name: str, queries: int, documents: int) -> Search:
    """At most so many of each. A line is a document, or several if it is long, unless it is a short question.

    In a text with too few questions, the openings of some documents stand for queries.
    """
    lines = list(dict.fromkeys(" ".join(line.split()) for line in text.splitlines()))
    asked = dict.fromkeys(line for line in lines if line.endswith(QUESTION_MARKS) and len(line) <= LONGEST_QUERY)
    if len(asked) < FEWEST_QUERIES or len(lines) - len(asked) < FEWEST_DOCUMENTS:
        asked = {}
    found = [piece for line in lines if line not in asked for piece in textwrap.wrap(line, LONGEST_DOCUMENT)]
    if len(found) < FEWEST_DOCUMENTS:
        raise UserError(
            f"The evaluation text {name} has too few documents for a top ten to mean much: {len(found)}.",
            f"Give it {FEWEST_DOCUMENTS} different lines at the least, and better hundreds, with a document on each.",
        )
    kept = _spread(found, documents)
    return Search(_spread([*asked] or [textwrap.wrap(each, OPENING)[0] for each in kept], queries), kept)


def _terms(text: str) -> set[str]:
    """Runs of three characters, which serve in scripts without spaces too."""
    return set(re.findall("(?=(...))", text.casefold()))


def shortlists(search: Search, length: int) -> list[list[str]]:
    """For each query, the documents that a keyword search would hand to a reranker. A rare term counts for more."""
    terms = {document: _terms(document) for document in search.documents}
    uses = Counter(term for found in terms.values() for term in found)

    def shortlist(query: str) -> list[str]:
        wanted = sorted(_terms(query))
        match = {each: sum(1 / uses[term] for term in wanted if term in found) for each, found in terms.items()}
        return sorted(search.documents, key=match.__getitem__, reverse=True)[:length]

    return [shortlist(query) for query in search.queries]
