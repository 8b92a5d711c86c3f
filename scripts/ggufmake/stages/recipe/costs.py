"""What the sensitivity stage hands to the tune stage, and the file that holds it."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from ggufmake import files

Costs = dict[str, dict[str, float]]


@dataclass
class Sensitivities:
    """The KL divergence of each type of each tensor, with compensation and without.

    Each tensor's `arrays` have these names in the file: "shares", each token's weight in its Hessian; "energy", that
    Hessian's diagonal; those of a RowFeedback, if it has one; and for the embedding, the arguments of its Hessian.
    """

    costs: Costs = field(default_factory=dict)
    plain_costs: Costs = field(default_factory=dict)
    arrays: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        flat = {f"{name}/{key}": array.clone() for name, own in self.arrays.items() for key, array in own.items()}
        files.write_bytes(path, save(flat, {"costs": json.dumps([self.costs, self.plain_costs])}))

    @classmethod
    def read(cls, path: Path) -> Sensitivities:
        with safe_open(path, "pt") as file:
            sensitivities = cls(*json.loads(file.metadata()["costs"]))
            for both in sorted(file.keys()):
                name, key = both.split("/")
                sensitivities.arrays.setdefault(name, {})[key] = file.get_tensor(both)
        return sensitivities
