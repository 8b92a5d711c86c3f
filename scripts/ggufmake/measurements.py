"""The JSON files that one stage writes about a GGUF, and later ones read."""

from typing import NotRequired, TypedDict, final

from ggufmake.manifest import FileDigest

# The name of the evaluation text, unless the config lists its own.
SELF_WRITTEN = "self-written"


class Estimate(TypedDict):
    """With its standard error. A report adds whether no file as small beats it."""

    value: float
    error: float
    best_trade_off: NotRequired[bool]


class TensorStats(TypedDict):
    name: str
    type: str
    shape: list[int]
    bits_per_weight: float
    rmse: float
    relative_rmse: float
    max_error: float
    fallback: str | None


class Stats(TypedDict):
    file: str
    size: int
    bits_per_weight: float
    types: dict[str, int]
    tensors: list[TensorStats]


class Answer(TypedDict):
    prompt: str
    expect: str | None
    text: str
    tokens: int
    tokens_per_second: float
    stopped: bool


class Similarities(TypedDict):
    sentences: list[str]
    dimensions: int
    related: float
    unrelated: float


class Relevance(TypedDict):
    """A reranker's scores for a document that answers a query, and for one that does not."""

    related: float
    unrelated: float


class SmokeTest(FileDigest, total=False):
    """An embedding model has only `embeddings`, and a reranker only `scores`."""

    seed: int
    replies: list[Answer]
    embeddings: Similarities
    scores: Relevance


class EvaluationText(TypedDict):
    """With no `source`, the model wrote it or, if it has `queries`, it is ggufmake's sample.

    The passages are then the documents that are searched. A reranker ranks a `shortlist` of them for each query.
    """

    source: str | None
    passages: int
    tokens: int
    digest: str
    queries: NotRequired[int]
    shortlist: NotRequired[int]


@final
class Score(TypedDict):
    """How closely a file follows the unquantized one on a text. A report moves out what all files share."""

    text: NotRequired[EvaluationText]
    kl: Estimate
    kl_99: Estimate
    perplexity: Estimate
    reference_perplexity: NotRequired[Estimate]
    perplexity_ratio: Estimate
    same_top: Estimate
    kl_by_run: list[float]
    best_trade_off: NotRequired[bool]
    within_noise_of: NotRequired[list[str]]


@final
class RetrievalScore(TypedDict):
    """The same for an embedding model or a reranker."""

    text: NotRequired[EvaluationText]
    cosine: Estimate
    lowest_cosine: float
    top_ten_overlap: Estimate
    same_top: Estimate
    distance_by_run: list[float]
    best_trade_off: NotRequired[bool]
    within_noise_of: NotRequired[list[str]]


AnyScore = Score | RetrievalScore


class FileEvaluation(FileDigest):
    texts: dict[str, AnyScore]


class Rate(Estimate):
    """Tokens per second, over so many tokens."""

    tokens: int


class Speed(TypedDict):
    """An embedding model or a reranker only reads."""

    prompt: Rate
    generation: NotRequired[Rate]
    repetitions: int
    threads: int
    hardware: str


class Corpus(FileDigest):
    tokens: int


class Coverage(TypedDict):
    """Of so many tensors, those that an importance matrix says nothing about, in whole or for some experts."""

    tensors: int
    unreached_tensors: list[str]
    unreached_experts: dict[str, list[int]]


class ImatrixReport(FileDigest, Coverage):
    corpus: Corpus | None
