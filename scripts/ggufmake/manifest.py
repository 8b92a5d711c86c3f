"""The record that lies beside each GGUF: what it was made from, with what, and how it was checked."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NotRequired, Required, TypedDict, cast
lazy from importlib.metadata import version

import ggufmake
from ggufmake import digests, files, paths
from ggufmake.errors import UserError
from ggufmake.revisions import EDITIONS, REVISIONS

FORMAT = 1
# The `type` of a projector, unquantized and at q8_0.
PROJECTOR, SMALL_PROJECTOR = "mmproj", "mmproj-q8_0"
PACKAGES = ("transformers", "tokenizers", "torch", "numpy")


class FileDigest(TypedDict):
    file: str
    sha256: str


class Part(FileDigest):
    size: int


class Provenance(TypedDict):
    """A Hub id with its commit, or a folder with none, and the SHA-256 of each file that was read."""

    source: str
    commit: str | None
    files: dict[str, str]


class AdapterProvenance(Provenance):
    merge: bool


class LlamaCppIdentity(TypedDict):
    commit: str | None
    source: str
    sha256: str
    cmake_options: list[str]


class OwnBuild(TypedDict):
    own_build: dict[str, str]


class ConversionSettings(TypedDict):
    chat_template: str | None
    stop_tokens: list[str] | None
    accept: list[str]
    trust_remote_code: NotRequired[bool]
    anonymous: NotRequired[bool]


class RecipeSettings(TypedDict):
    size: int | None
    start: str | None
    pin: dict[str, str]
    compensate: bool


class VariantSettings(TypedDict):
    start: str
    embeddings: str | None
    output: str | None
    pin: dict[str, str]


class RecipeOutcome(RecipeSettings):
    estimated_kl: float
    reproducibility: str


class Inputs(TypedDict, total=False):
    """An adapter has only the first, and only a recipe the last three."""

    unquantized: Required[FileDigest]
    imatrix: FileDigest | None
    quantizer: LlamaCppIdentity | OwnBuild
    corpus: FileDigest
    machine: dict[str, str]
    threads: int


class Check(TypedDict, total=False):
    """Its result, and the figures that its kind has."""

    result: str
    reason: str
    limits: list[str]
    texts: int
    pre_tokenizer: str | None
    conversations: int
    count: int
    corrections: list[str]
    left_out: list[str]
    effect_on_logits: float
    bos_tokens_added: int
    eos_tokens_added: int
    stop_tokens: list[str]
    also_stops_at: list[str]
    compared: str
    tokens: int
    difference: float
    tolerance: float
    worst_token: float
    tensors: int
    samples: int
    dimensions: int
    text_only: bool
    quantized_before: str


class Lineage(TypedDict):
    """What every file repeats from the manifest of the unquantized one."""

    model: str
    source: Provenance
    adapter: NotRequired[AdapterProvenance]
    llama_cpp: LlamaCppIdentity
    packages: dict[str, str]
    settings: ConversionSettings


class StepVersions(TypedDict, total=False):
    """By rule. ggufmake 0.1 wrote neither."""

    revisions: dict[str, int]
    editions: dict[str, int]


class Description(Lineage, StepVersions):
    """All that the stage itself says of its file."""

    type: str
    checks: dict[str, Check]
    inputs: NotRequired[Inputs]
    work: NotRequired[dict[str, int]]
    fallbacks: NotRequired[dict[str, str]]
    tensors: NotRequired[dict[str, str]]
    recipe: NotRequired[RecipeOutcome]
    variant: NotRequired[VariantSettings]


class Manifest(Description, Part):
    format: int
    split_size: NotRequired[int]
    parts: NotRequired[list[Part]]


def versions() -> dict[str, str]:
    return {"ggufmake": ggufmake.__version__} | {package: version(package) for package in PACKAGES}


def made_by(rule: str, origin: StepVersions | None = None) -> StepVersions:
    """The revision and edition of this rule, after those in the manifest of the file that it read."""
    earlier = origin or {}
    return {
        "revisions": earlier.get("revisions", {}) | {rule: REVISIONS[rule]},
        "editions": earlier.get("editions", {}) | {rule: EDITIONS[rule]},
    }


def lineage(origin: Lineage) -> Lineage:
    return cast(Lineage, {key: value for key, value in origin.items() if key in Lineage.__annotations__})


def deciding(llama_cpp: Mapping[str, object]) -> dict[str, object]:
    """The part of a llama.cpp's identity that decides a result: not where its source was found."""
    return {key: value for key, value in llama_cpp.items() if key not in ("source", "commit")}


def llama_cpp_version(identity: LlamaCppIdentity) -> str:
    return identity["commit"] or f"from a source tree with the digest {identity['sha256'][:12]}"


@contextmanager
def sealing(file: Path) -> Iterator[Future[str]]:
    """Hashes the file and flushes it to the disk while the caller checks it."""
    with ThreadPoolExecutor() as pool:
        flushed = pool.submit(files.flush, file)
        yield pool.submit(files.sha256, file)
        flushed.result()


def hand_over(file: Path, sha256: str, target: Path, content: Description) -> None:
    """Moves a checked file out of scratch space, and writes its manifest."""
    head = {"format": FORMAT, "file": target.name, "size": file.stat().st_size, "sha256": sha256}
    file.replace(target)
    digests.remember(target, sha256)
    files.write_json(paths.manifest_of(target), {**head, **content})


def load(path: Path) -> Manifest:
    if not path.is_file():
        raise UserError(
            f"The manifest {path} does not exist.", "ggufmake writes one beside each GGUF: keep the two together."
        )
    content = files.read_json(path)
    if not isinstance(content, dict) or not {"format", "file", "size", "sha256", "model"} <= content.keys():
        raise UserError(f"{path} is not a manifest of ggufmake's.", "Give the .json that lies beside the GGUF.")
    if content["format"] != FORMAT:
        raise UserError(
            f"{path} has format {content['format']}, and this ggufmake reads {FORMAT}.", "Upgrade ggufmake."
        )
    return cast(Manifest, content)


def read(gguf: Path) -> Manifest:
    """The manifest of a file that must still be the one that it describes."""
    content = load(paths.manifest_of(gguf))
    if digests.of(gguf) != content["sha256"]:
        raise UserError(f"{gguf} has changed since it was checked.", "Move it away, and run the command again.")
    return content


def projector_beside(gguf: Path) -> Path | None:
    """The one that was made from the same source as this file."""
    with suppress(UserError):
        record = load(paths.manifest_of(gguf.with_name(paths.SPLIT_PART.sub("", gguf.name))))
        projector = gguf.with_name(Path(paths.PROJECTOR.format(model=record["model"])).name)
        if projector.is_file() and load(paths.manifest_of(projector))["source"]["files"] == record["source"]["files"]:
            return projector
    return None
