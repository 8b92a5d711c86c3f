"""The one record that the page, the JSON and the console all show."""

from typing import NotRequired, TypedDict

from ggufmake.manifest import Check, Part
from ggufmake.measurements import Answer, AnyScore, Estimate, EvaluationText, ImatrixReport, Speed, TensorStats


class TypedFile(Part):
    type: str


class FileEntry(TypedFile):
    bits_per_weight: float
    memory: int
    imatrix: bool
    quality: dict[str, AnyScore]
    speed: Speed
    replies: list[Answer]
    checks: dict[str, Check]
    tensors: list[TensorStats]


class TextEntry(EvaluationText):
    reference_perplexity: NotRequired[Estimate]


class Recommendation(TypedDict):
    type: str
    reason: str
    notes: list[str]


class Report(TypedDict):
    model: str
    unquantized: TypedFile
    llama_cpp: str
    recommendation: Recommendation
    texts: dict[str, TextEntry]
    memory: dict[str, int]
    imatrix: ImatrixReport | None
    files: list[FileEntry]
