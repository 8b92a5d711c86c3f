"""Chooses the files of a repository or folder that a conversion reads. Nothing else is fetched, hashed or opened."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from ggufmake import files
from ggufmake.errors import UserError

LICENCE_FILES = re.compile(r"(?i:LICEN[CS]E|NOTICE|USE_POLICY)([-_][A-Za-z]+)?(\.(?:txt|md|rst|pdf))?")
SMALL_FILES = re.compile(
    rf"README\.md|{LICENCE_FILES.pattern}|(adapter_|generation_|tokenizer_|embedding_|hf_quant_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|modules|tekken)\.json|(merges|vocab)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(chat_template|additional_chat_templates/[\w-]+)\.jinja"
    r"|\d+_(Pooling|Dense)/config\.json|\d+_Dense/model\.safetensors"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json"
)
# Only a source that is to have a projector lists these in its snapshot.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
SHARD = re.compile(r"(model|pytorch_model)-\d+-of-(\d+)\.(safetensors|bin)")


def list_folder(folder: Path) -> list[str]:
    inner = [*folder.glob("*_Pooling/*"), *folder.glob("*_Dense/*"), *folder.glob("additional_chat_templates/*")]
    return sorted(str(path.relative_to(folder)) for path in (*folder.iterdir(), *inner) if path.is_file())


def small_files(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if SMALL_FILES.fullmatch(name))


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin")) and name != "training_args.bin" and "_Dense/" not in name


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_notice(name: str) -> bool:
    return name == "README.md" or bool(LICENCE_FILES.fullmatch(name))


def candidates(folder: Path) -> list[str]:
    """Every file of a folder that a conversion might read."""
    return [
        name
        for name in list_folder(folder)
        if SMALL_FILES.fullmatch(name) or name in PROCESSOR_FILES or is_weights(name)
    ]


def read_from(folder: Path, is_adapter: bool) -> list[str]:
    """Those that it does read or, of a folder that it would refuse, all the candidates."""
    names = list_folder(folder)
    try:
        weights = adapter_files(str(folder), names) if is_adapter else weight_files(names, folder)
        processor = [name for name in PROCESSOR_FILES if name in names and not is_adapter]
        return sorted(without_lfs_pointers(folder, small_files(names)) + processor + weights)
    except UserError:
        return candidates(folder)


def is_lfs_pointer(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(23) == b"version https://git-lfs"


def without_lfs_pointers(folder: Path, names: list[str]) -> list[str]:
    """Refuses a pointer, unless it stands for a SentencePiece model that tokenizer.json makes needless."""
    pointers = [name for name in names if is_lfs_pointer(folder / name)]
    for name in pointers:
        if not (name.endswith(".model") and "tokenizer.json" in names):
            raise UserError(
                f"{folder / name} is a Git LFS pointer, not the file itself.",
                "Run `git lfs install && git lfs pull` in that folder, or give the model's Hub id as the source.",
            )
    return [name for name in names if name not in pointers]


def adapter_files(source: str, names: Collection[str]) -> list[str]:
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if name in names:
            return [name]
    raise UserError(f"{source} has no adapter_model.safetensors or adapter_model.bin.", "Fetch the whole adapter.")


def _indexed_shards(index: Path) -> list[str]:
    content = files.read_json(index)
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{index} has no weight_map.", "Repair the file, or fetch it again.")
    shards = sorted({str(shard) for shard in weight_map.values()})
    for shard in shards:
        if PurePosixPath(shard).name != shard or shard == "..":
            raise UserError(f"{index} points outside its folder, at {shard!r}.", "Shards must lie beside their index.")
    return shards


def _weight_sets(names: Collection[str], folder: Path | None) -> Iterator[list[str]]:
    """The copies of the weights that a source seems to hold, in the order that transformers prefers."""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        if f"{stem}.{suffix}" in names:
            yield [f"{stem}.{suffix}"]
        if folder and f"{stem}.{suffix}.index.json" in names:
            yield _indexed_shards(folder / f"{stem}.{suffix}.index.json")
        counts = {shard[2] for name in names if (shard := SHARD.fullmatch(name)) and shard[3] == suffix}
        if len(counts) == 1:
            count = counts.pop()
            yield [f"{stem}-{n + 1:0{len(count)}}-of-{count}.{suffix}" for n in range(min(int(count), len(names) + 1))]
    others = [name for name in names if re.fullmatch(r"(?!adapter|consolidated|\.)[^/]+\.safetensors", name)]
    if len(others) == 1 and not SHARD.fullmatch(others[0]):
        yield others
    if not folder and (ggufs := sorted(filter(is_gguf, names))):  # a GGUF source's listing has only its parts
        yield ggufs


def weight_files(names: Collection[str], folder: Path | None) -> list[str]:
    """One whole copy of the weights. `folder` holds the index files; without it the names alone decide."""
    sets, pointers = [], []
    for shards in _weight_sets(names, folder):  # one at a time, so that a leftover index is never read
        sets.append(shards)
        if all(shard in names for shard in shards):
            if not (folder and is_lfs_pointer(folder / shards[0])):
                return shards
            pointers.append(shards)  # a clone may have pulled another format
    if pointers:
        return pointers[0]
    if sets:
        missing = [shard for shard in sets[0] if shard not in names]
        raise UserError(f"The weights are incomplete: {', '.join(missing[:5])} is missing.", "Fetch the missing files.")
    raise UserError(
        "The source holds no weights: it has no model.safetensors, pytorch_model.bin or shards of either.",
        "Give a model in the transformers format as the source.",
    )
