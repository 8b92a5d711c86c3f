"""What `ggufmake check` finds."""

from typing import NotRequired, TypedDict

from ggufmake.manifest import Check

FAILED = "failed"


class Difference(TypedDict):
    """A key, or a rope tensor, whose value is not the one that the source calls for. None means that it is absent."""

    key: str
    found: str | None
    wanted: str | None
    fails: list[str]


class Verdict(TypedDict):
    """A difference that `fails` no check is harmless. A file is `repairable` if those that do are its only faults."""

    file: str
    source: str
    commit: str | None
    passed: bool
    repairable: bool
    checks: dict[str, Check]
    differences: list[Difference]
    kl_divergence: NotRequired[float]
    cosine: NotRequired[float]
    repaired: NotRequired[str]
