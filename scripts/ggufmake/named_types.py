"""The names of types: a llama.cpp's own, and the variants and sets that publishers use besides."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from ggufmake.errors import UserError, nearest

# Each is a stock type whose embeddings and output layer are q8_0.
LARGE_HEADS = {"q2_k_l": "q2_k", "q3_k_xl": "q3_k_l", "q4_k_l": "q4_k_m", "q5_k_l": "q5_k_m", "q6_k_l": "q6_k"}

SETS = {
    "usual": ["q4_k_m", "q5_k_m", "q8_0"],
    "static": [
        "q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "q8_0",
    ],
    "full": [
        "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s", "q2_k", "iq3_xxs", "iq3_xs", "q3_k_s",
        "iq3_s", "iq3_m", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_k_s", "q4_k_m", "q4_1", "q5_k_s",
        "q5_k_m", "q6_k",
    ],
    "large_heads": list(LARGE_HEADS),
}  # fmt: skip


@dataclass(frozen=True)
class KnownTypes:
    """Those of one llama.cpp: of whole files, in lower case, and of single tensors, as ggml spells them."""

    files: tuple[str, ...]
    need_imatrix: tuple[str, ...]
    tensors: tuple[str, ...]

    def file_type(self, name: str, recipes: Iterable[str] = ()) -> str:
        if name.lower() not in (known := [*self.files, *recipes]):
            raise UserError(f"There is no type {name}.", nearest(name, known))
        return name.lower()

    def tensor_type(self, name: str) -> str:
        known = {kind.lower(): kind for kind in self.tensors}
        if name.lower() not in known:
            raise UserError(f"A tensor cannot have the type {name}.", nearest(name, self.tensors))
        return known[name.lower()]

    def own_name(self, name: str, kind: str = "recipe") -> str:
        if not re.fullmatch(r"\w+(\.\d\w*)?", name, re.ASCII) or name.lower() in (*self.files, "lora"):
            remedy = "Use one word, such as best or 4.5gb, that is no stock type."
            raise UserError(f"{name} cannot name a {kind}.", remedy)
        return name.lower()

    def with_variants(self, variants: Mapping[str, set[str]]) -> Self:
        """Each variant comes with the types that it uses."""
        guided = [name for name, used in variants.items() if used & {*self.need_imatrix}]
        return replace(self, files=(*self.files, *variants), need_imatrix=(*self.need_imatrix, *guided))

    def collide(self, one: str, other: str, recipes: Iterable[str]) -> bool:
        """Whether two models could have a file of one name, on a disk that ignores letter case too."""
        short, long = sorted((one.lower(), other.lower()), key=len)
        stem, _, suffix = long.rpartition("-")
        is_projector = long in (f"mmproj-{short}", f"mmproj-{short}-q8_0")
        return short == long or is_projector or (stem == short and suffix in (*self.files, "lora", *recipes))
