"""Tells llama.cpp how a mixture scores its experts, where config.json leaves that to the class."""

from ggufmake.llama.abilities import Family
from ggufmake.llama.converter import Conversion

SIGMOID = 2


def settle(conversion: Conversion, family: Family) -> None:
    """The routers that follow DeepSeek V3's have a bias on their scores, and take their sigmoid.

    transformers saves no scoring_func for them. llama.cpp would refuse the file or, for V3 itself, take V2's softmax.
    """
    key = f"{conversion.architecture}.expert_gating_func"
    has_bias = any(name.endswith("exp_probs_b.bias") for name in conversion.tensor_names)
    is_read = family.needs_a_gating_function or conversion.architecture == "deepseek2"
    if is_read and has_bias and not conversion.get(key):
        conversion.set(key, SIGMOID)
