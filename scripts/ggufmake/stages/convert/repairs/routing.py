"""Tells llama.cpp how a mixture scores its experts, where config.json leaves that to the class."""

from ggufmake.llama.converter import Conversion

SIGMOID = 2


def settle(conversion: Conversion) -> None:
    """DeepSeek V3 shares V2's architecture, but has a bias on its scores and takes their sigmoid.

    transformers saves no scoring_func for it, and llama.cpp would then take V2's softmax.
    """
    key = "deepseek2.expert_gating_func"
    has_bias = any(name.endswith("exp_probs_b.bias") for name in conversion.tensor_names)
    if conversion.architecture == "deepseek2" and has_bias and not conversion.get(key):
        conversion.set(key, SIGMOID)
