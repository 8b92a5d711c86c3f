"""How `llama-cli -hf` chooses among a repository's files, which is by their names alone."""

import re
from collections.abc import Iterable

# A .gguf file is a model unless its name has one of these.
OTHER_KINDS = ("imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")
HIDING_SUFFIX = ".bin"


def is_model(name: str) -> bool:
    return name.endswith(".gguf") and not any(kind in name for kind in OTHER_KINDS)


def hidden(name: str) -> str:
    """A name for an adapter or an imatrix that cannot pass for a model's. llama.cpp reads those by their content."""
    return name.removesuffix(".gguf") + HIDING_SUFFIX if is_model(name) else name


def answering_to(tag: str, names: Iterable[str]) -> list[str]:
    """The files that REPOSITORY:TAG could give. llama.cpp takes the first that the Hub lists."""
    return [name for name in names if is_model(name) and re.search(f"(^|[-./]){tag}[.-]", name, re.IGNORECASE)]
