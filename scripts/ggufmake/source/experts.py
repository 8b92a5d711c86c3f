"""Keeps a large mixture's experts on the disk. transformers would copy each layer's into one tensor, in memory."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

MOST_BYTES_COPIED = 10**9
ONE_EXPERT = re.compile(r"(?P<layer>.*\.\d+\.)[\w.]*experts\.(?P<number>\d+)\.(?P<role>\w+)\.weight")
ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Stack:
    """Stands for such a tensor. transformers takes one expert from it at a time."""

    experts: list[list[torch.Tensor]]

    def __getitem__(self, number: Any) -> torch.Tensor:
        return torch.cat(self.experts[int(number)]).float()


def are_large(weights: dict[str, torch.Tensor]) -> bool:
    return sum(tensor.nbytes for name, tensor in weights.items() if ONE_EXPERT.fullmatch(name)) > MOST_BYTES_COPIED


def set_aside(skeleton: Any, weights: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, Stack]]:
    """The weights to load, with placeholders that take no memory, and the stack to put in place of each.

    `skeleton` is the model on the meta device. Experts that do not fit it are left for transformers to judge.
    """
    stored: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for one in filter(None, map(ONE_EXPERT.fullmatch, weights)):
        stored[one["layer"], ROLES.get(one["role"], one["role"])][int(one["number"])] = one[0]
    loaded, stacks = dict(weights), {}
    for name, fused in skeleton.named_parameters():
        if not (found := re.fullmatch(r"(.*\.\d+\.)[\w.]*experts\.(\w+)", name)) or found[2] not in PARTS:
            continue
        parts = [stored[found[1], role] for role in PARTS[found[2]]]
        shapes = {weights[each].shape for part in parts for each in part.values()}
        is_whole = all(sorted(part) == list(range(len(fused))) for part in parts)
        if is_whole and shapes == {(fused.shape[1] // len(parts), fused.shape[2])}:
            stacks[name] = Stack([[loaded.pop(part[number]) for part in parts] for number in range(len(fused))])
            loaded[name] = stacks[name].experts[0][0].new_zeros(()).expand(fused.shape)
    return loaded, stacks


def put_back(model: Any, stacks: dict[str, Stack]) -> None:
    for name, stack in stacks.items():
        owner, _, attribute = name.rpartition(".")
        delattr(model.get_submodule(owner), attribute)
        setattr(model.get_submodule(owner), attribute, stack)
