"""All that the checks hold a file to."""

from dataclasses import dataclass
from typing import Any

from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.reference import Reference
from ggufmake.stages.convert.checks.token_ids import Comparison


@dataclass(frozen=True)
class LostRope:
    """A setting that no file of a family can carry, and the rope that llama.cpp applies for want of it."""

    setting: str
    applied: dict[str, Any]


@dataclass(frozen=True)
class Expectations:
    vocabulary: Vocabulary
    comparison: Comparison
    known_pre_tokenizer: str | None
    stops: list[int]
    templates: dict[str, str]
    named_tokens: dict[str, str]
    reference: Reference
    context_length: int
    is_reranker: bool
    # What llama.cpp does with the best file that it could have. A file under test must not be the one to say so.
    control_tokens: set[int]
    ending_tokens: set[int]
    has_windows: bool
    lost_rope: LostRope | None
