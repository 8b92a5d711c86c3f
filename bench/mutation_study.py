"""Counts the changes to a right file that alter its output, and those of them that `ggufmake check` catches.

python bench/mutation_study.py [FAMILY...]
"""

import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import families
import mutations
import stages
from ggufmake.commands.any_gguf import quietly
from ggufmake.console import say
from known_families import FAMILIES

STUDIED = ("llama 3", "gemma 2", "qwen 3 moe", "phi 3", "gpt-neox")
# These two compare a file with our own conversion. The others judge every build too.
OF_CHECK_ALONE = {"tensors", "settings"}


def row(family: str) -> list[object]:
    name, settings = FAMILIES[family]
    longer = {"max_position_embeddings": 1024} | ({"sliding_window": 128} if family == "gemma 2" else {})
    with tempfile.TemporaryDirectory() as folder:
        outcomes = list(mutations.study(stages.build(families.save(Path(folder, "source"), name, **longer | settings))))
    altering = [each for each in outcomes if each.alters]
    for each in outcomes:
        if each.alters != bool(each.failed):
            say(f"{family}: {each.change}: {'MISSED' if each.alters else f'no effect seen, yet {each.failed} failed'}")
    caught, by_running = (sum(bool(each.failed - ignored) for each in altering) for ignored in (set(), OF_CHECK_ALONE))
    return [family, len(outcomes), len(altering), caught, by_running]


if __name__ == "__main__":
    with quietly():
        rows = [row(family) for family in sys.argv[1:] or STUDIED]
    print(tabulate(rows, ["family", "changes", "alter the output", "caught", "by running the file"], "github"))
