"""What a llama.cpp can do, read from its source: its types, architectures and pre-tokenizers."""

import ast
import re
from dataclasses import dataclass
from functools import cache

from ggufmake.llama import pin
from ggufmake.llama.tree import Tree
from ggufmake.named_types import KnownTypes

LINE_COMMENT = re.compile(r"^\s*//.*\n", re.MULTILINE)
FILE_TYPE = re.compile(r'\{\s*"(\w+)"\s*,\s*(LLAMA_FTYPE_\w+)\s*,')
MAIN_TENSOR_TYPE = re.compile(r"((?:case LLAMA_FTYPE_\w+:\s*)+)(?:return|default_type =) (GGML_TYPE_\w+);")
IMATRIX_RULE = re.compile(r"bool tensor_requires_imatrix\(.*?((?:case GGML_TYPE_\w+:\s*)+)return true;", re.DOTALL)
TENSOR_TYPE = re.compile(r'\[(GGML_TYPE_\w+)\] = \{\s*\.type_name\s*= "(\w+)"')
SPLITTING_RULE = re.compile(r"((?:case LLAMA_VOCAB_PRE_TYPE_\w+:\s*)+)(regex_exprs.*?)break;", re.DOTALL)
PRE_TOKENIZER = re.compile(r"if \((\s*tokenizer_pre == [^{]*)\{\s*pre_type = (\w+)([^}]*)\}")
HEAD_TENSOR, ROPE_TENSOR = re.compile(r"tn\(LLM_TENSOR_OUTPUT,"), re.compile(r"tn\(LLM_TENSOR_ROPE_FREQS,")
LONG_ROPE_TENSOR = re.compile(r"tn\(LLM_TENSOR_ROPE_FACTORS_LONG,")
NEEDED_GATING = re.compile(r"get_key\(LLM_KV_EXPERT_GATING_FUNC, *[\w.]+\)")
WINDOW_PATTERN = re.compile(r"load_swa_pattern\(ml, (\d+)([^)]*)\)")
# The converter's tables of classes.
TEXT_MODELS, PROJECTORS = "TEXT_MODEL_MAP", "MMPROJ_MODEL_MAP"
# Older runtimes know these names too, so one of them stands for its family.
USUAL_PRE_TOKENIZERS = [
    "gpt-2", "smollm", "llama-bpe", "qwen2", "dbrx", "qwen35", "gpt-4o", "tekken", "deepseek-v3", "falcon",
]  # fmt: skip


def _find(tree: Tree, name: str, pattern: re.Pattern[str], what: str) -> list[tuple[str, ...]]:
    if found := [match.groups() for match in pattern.finditer(LINE_COMMENT.sub("", tree.read(name)))]:
        return found
    raise tree.unfamiliar(f"its {what} cannot be found in {name}")


def types(tree: Tree) -> KnownTypes:
    return pin.TYPES if tree.is_pinned else read_types(tree)


def read_types(tree: Tree) -> KnownTypes:
    quantizer = "src/llama-quant.cpp"
    file_types = {name.lower(): code for name, code in _find(tree, "tools/quantize/quantize.cpp", FILE_TYPE, "types")}
    main_types = {
        code: tensor_type
        for cases, tensor_type in _find(tree, quantizer, MAIN_TENSOR_TYPE, "default tensor types")
        for code in re.findall(r"LLAMA_FTYPE_\w+", cases)
    }
    guided = re.findall(r"GGML_TYPE_\w+", "".join(IMATRIX_RULE.findall(tree.read(quantizer))))
    # A mix such as iq3_xs needs one for only some of its tensors, which no table of the source shows.
    need_imatrix = [
        name for name, code in file_types.items() if main_types.get(code) in guided or name in pin.TYPES.need_imatrix
    ]
    tensor_types = _find(tree, "ggml/src/ggml.c", TENSOR_TYPE, "tensor types")
    writable = [name for code, name in tensor_types if code in main_types.values()]
    return KnownTypes(tuple(file_types), tuple(need_imatrix), tuple(writable))


@cache
def architectures(tree: Tree, table: str = TEXT_MODELS) -> list[str]:
    """Runs only the statements that fill the converter's table: to import the converter takes seconds."""
    name = "conversion/__init__.py"
    statements = [
        statement
        for statement in ast.parse(tree.read(name)).body
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr)
        and any(isinstance(node, ast.Name) and node.id == table for node in ast.walk(statement))
    ]
    variables: dict[str, dict[str, str]] = {}
    try:
        exec(compile(ast.Module(list(statements), []), name, "exec"), variables)
        return list(variables[table])
    except NameError, KeyError:
        raise tree.unfamiliar(f"its {table} cannot be read from {name}") from None


def byte_level_pre_tokenizers(tree: Tree, whole_words: bool) -> list[str]:
    """One name for each distinct way to split text for a byte-level BPE, the likeliest first.

    `whole_words` is a tokenizer's ignore_merges, which shows on so few words that probes alone could miss it.
    """
    source = "src/llama-vocab.cpp"
    cases = _find(tree, source, SPLITTING_RULE, "rules for splitting text")
    rules = {kind: rule for kinds, rule in cases for kind in re.findall(r"LLAMA_\w+", kinds)}
    behaviours = {
        name: (rules.get(kind, ""), "ignore_merges = true" in rest)
        for names, kind, rest in _find(tree, source, PRE_TOKENIZER, "pre-tokenizers")
        for name in re.findall('"([^"]+)"', names)
    }
    distinct: dict[tuple[str, bool], str] = {}
    for name in filter(behaviours.__contains__, [*USUAL_PRE_TOKENIZERS, *behaviours]):
        if "byte_encode = false" not in behaviours[name][0]:  # these can abort on a byte-level vocabulary
            distinct.setdefault(behaviours[name], name)
    return sorted(distinct.values(), key=lambda name: behaviours[name][1] != whole_words)


@dataclass(frozen=True)
class Family:
    """What llama.cpp can take from a file of one architecture, beyond what its converter always writes."""

    holds_a_head: bool
    takes_rope_factors: bool
    takes_a_long_rope: bool
    needs_a_gating_function: bool
    # Without a list in the file, the first or the last of every so many layers attends to the whole text.
    window_period: int | None
    full_layer_is_first: bool

    def default_windows(self, layers: int) -> list[bool] | None:
        """Which layers have a sliding window. None if the file cannot say otherwise."""
        if not (period := self.window_period):
            return None
        return [number % period != (0 if self.full_layer_is_first else period - 1) for number in range(layers)]


def family(tree: Tree, architecture: str) -> Family:
    """Where the source shows nothing, no repair is tried, and the checks judge the converter's own file."""
    path = tree.folder / "src" / "models" / f"{architecture.replace('_', '-')}.cpp"
    source = LINE_COMMENT.sub("", path.read_text(errors="replace")) if path.is_file() else ""
    windows = WINDOW_PATTERN.search(source)
    period, is_first = (int(windows[1]), "true" in windows[2]) if windows else (None, False)
    head, rope, long_rope = (bool(each.search(source)) for each in (HEAD_TENSOR, ROPE_TENSOR, LONG_ROPE_TENSOR))
    return Family(head, rope, long_rope, bool(NEEDED_GATING.search(source)), period, is_first)
