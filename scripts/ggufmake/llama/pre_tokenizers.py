"""The pre-tokenizers that llama.cpp implements, read from its source."""

import re

from ggufmake.llama import fetch

# Older runtimes know these names too, so one of them stands for its family.
USUAL = ["gpt-2", "smollm", "llama-bpe", "qwen2", "dbrx", "qwen35", "gpt-4o", "tekken", "deepseek-v3", "falcon"]


def byte_level(whole_words: bool) -> list[str]:
    """One name for each distinct way to split text for a byte-level BPE, the likeliest first.

    `whole_words` is a tokenizer's ignore_merges, which shows on so few words that probes alone could miss it.
    """
    source = (fetch.tree() / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    source = re.sub(r"(?m)^\s*//.*\n", "", source)
    cases = re.findall(r"((?:case LLAMA_VOCAB_PRE_TYPE_\w+:\s*)+)(regex_exprs.*?)break;", source, re.DOTALL)
    rules = {kind: rule for kinds, rule in cases for kind in re.findall(r"LLAMA_\w+", kinds)}
    branches = re.findall(r"if \((\s*tokenizer_pre == [^{]*)\{\s*pre_type = (\w+)([^}]*)\}", source)
    behaviours = {
        name: (rules.get(kind, ""), "ignore_merges = true" in rest)
        for names, kind, rest in branches
        for name in re.findall('"([^"]+)"', names)
    }
    distinct: dict[tuple[str, bool], str] = {}
    for name in [*USUAL, *behaviours]:
        if "byte_encode = false" not in behaviours[name][0]:  # these can abort on a byte-level vocabulary
            distinct.setdefault(behaviours[name], name)
    return sorted(distinct.values(), key=lambda name: behaviours[name][1] != whole_words)
