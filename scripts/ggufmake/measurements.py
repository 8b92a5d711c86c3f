"""The JSON files that one stage writes about a GGUF, and later ones read."""

from typing import NotRequired, TypedDict

from ggufmake.manifest import FileDigest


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


class SmokeTest(FileDigest, total=False):
    """An embedding model has only `embeddings`."""

    seed: int
    replies: list[Answer]
    embeddings: Similarities


class EvaluationText(TypedDict):
    """With no `source`, the model wrote it."""

    source: str | None
    passages: int
    tokens: int
    digest: str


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


class FileEvaluation(FileDigest):
    texts: dict[str, Score]


class Rate(Estimate):
    """Tokens per second, over so many tokens."""

    tokens: int


class Speed(TypedDict):
    prompt: Rate
    generation: Rate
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
