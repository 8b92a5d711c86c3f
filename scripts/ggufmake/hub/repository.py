"""Everything that talks to the Hugging Face Hub."""

import hashlib
import io
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url, snapshot_download, try_to_load_from_cache
from huggingface_hub.file_download import hf_hub_download, http_get
from huggingface_hub.utils import build_hf_headers
from tqdm.auto import tqdm

from ggufmake import console, digests, files, paths, records
from ggufmake.config import HUB_GGUF
from ggufmake.errors import UserError, nearest
from ggufmake.hub import downloads
from ggufmake.records import State

LOG_IN = "set HF_TOKEN or run `hf auth login`"
HASH = re.compile("[0-9a-fA-F]{40}|[0-9a-fA-F]{64}")
WEIGHTS = re.compile(r"\.(gguf|safetensors|bin)(\.index\.json)?$", re.IGNORECASE)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"

# People set it to years, to mean no limit, and httpx2 then overflows as it connects.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 60 * 60)


@dataclass(frozen=True)
class Commit:
    """A repository at one commit. Each file has its size and, where the Hub gives them, its hashes."""

    source: str
    commit: str
    parameters: int | None
    files: dict[str, dict[str, Any]]


@contextmanager
def _explaining(source: str) -> Iterator[None]:
    """Words of our own: the library's hold request details, and sometimes signed addresses."""
    try:
        yield
    except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
        cause: BaseException = error
        while isinstance(cause, errors.LocalEntryNotFoundError) and cause.__cause__:
            cause = cause.__cause__
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if isinstance(cause, errors.GatedRepoError):
            message = f"{source} is gated.", f"Accept its terms at https://huggingface.co/{source}, then {LOG_IN}."
        elif isinstance(cause, errors.RevisionNotFoundError):
            message = f"{source} has no such revision.", "Set `revision` to one of its branches, tags or commits."
        elif isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
            message = (
                f"{source} is not a folder, and the Hub has no such model or refuses it.",
                f"Check the spelling. For a private model, {LOG_IN}.",
            )
        elif constants.HF_HUB_OFFLINE and not getattr(cause, "errno", None):
            message = (
                f"HF_HUB_OFFLINE is set, and your Hub cache does not hold all of {source}.",
                "Unset it, or download the model first with `hf download`.",
            )
        elif status == 429:
            message = f"The Hub is rate-limiting requests for {source}.", f"Wait and run again, or {LOG_IN}."
        elif isinstance(cause, OSError) and cause.errno and not status:
            raise
        else:
            message = (
                f"The connection to the Hub failed while fetching {source} ({status or type(cause).__name__}).",
                "Check the network, HF_ENDPOINT and any proxy, then run again: finished files are kept.",
            )
        raise UserError(*message) from None


def _listing(source: str, commit: str) -> dict[str, dict[str, Any]]:
    return {
        entry.path: {"size": entry.size, **({"sha256": entry.lfs.sha256} if entry.lfs else {"git": entry.blob_id})}
        for entry in HfApi().list_repo_tree(source, recursive=True, revision=commit)
        if isinstance(entry, RepoFile)
    }


def resolve(source: str, revision: str) -> Commit:
    """The commit of a source such as OWNER/NAME/FILE.gguf lists no other weights than that file's parts."""
    if not (gguf := HUB_GGUF.fullmatch(source)):
        return _resolve(source, revision, ("config.json", "adapter_config.json"))
    commit = _resolve(gguf["id"], revision, (gguf["file"],))
    parts = [str(part) for part in paths.parts_of(Path(gguf["file"]))]
    for part in parts:
        if part not in commit.files:
            there = [name for name in commit.files if name.lower().endswith(".gguf")]
            raise UserError(f"{gguf['id']} has no file {part}.", nearest(part, there) if there else "It has no GGUF.")
    kept = {name: entry for name, entry in commit.files.items() if name in parts or not WEIGHTS.search(name)}
    return replace(commit, parameters=None, files=kept)


def _resolve(source: str, revision: str, landmarks: tuple[str, ...]) -> Commit:
    """Offline, any of the `landmarks` leads to the commit's folder in the user's Hub cache."""
    with _explaining(source):
        for name in landmarks if constants.HF_HUB_OFFLINE else ():
            if isinstance(found := try_to_load_from_cache(source, name, revision=revision), str):
                folder = Path(found).parents[name.count("/")]
                inside = (path for path in folder.rglob("*") if path.is_file())
                sizes = {str(path.relative_to(folder)): {"size": path.stat().st_size} for path in sorted(inside)}
                return Commit(source, folder.name, None, sizes)
        info = HfApi().model_info(source, revision=revision)
        parameters = info.safetensors.total if info.safetensors else None
        return Commit(source, str(info.sha), parameters, _listing(source, str(info.sha)))


def _hash(entry: dict[str, Any], kind: str) -> str | None:
    """The Hub masks the hashes of a gated model with asterisks, until the user may read it."""
    return value.lower() if HASH.fullmatch(value := entry.get(kind) or "") else None


def unmasked(commit: Commit) -> Commit:
    """With the hashes that the Hub gives now, if it held some back when the commit was listed."""
    is_masked = any("*" in (entry.get("sha256") or entry.get("git") or "") for entry in commit.files.values())
    if not is_masked or constants.HF_HUB_OFFLINE:
        return commit
    with _explaining(commit.source):
        listing = _listing(commit.source, commit.commit)
    return replace(commit, files={name: listing[name] for name in commit.files})


def dataset_file(dataset: str, revision: str | None, name: str) -> Path:
    """One file of a dataset. It goes into the user's own Hub cache, where every model and work folder finds it."""
    with _explaining(f"datasets/{dataset}"):
        try:
            return Path(hf_hub_download(dataset, name, repo_type="dataset", revision=revision))
        except errors.RemoteEntryNotFoundError:
            raise UserError(f"The dataset {dataset} has no file {name}.", "Copy the path from its Files tab.") from None
        except errors.RepositoryNotFoundError as error:
            if isinstance(error, errors.GatedRepoError):
                raise
            remedy = f"Check the spelling. For a private dataset, {LOG_IN}."
            raise UserError(f"The Hub has no dataset {dataset}, or refuses it.", remedy) from None


def into_cache(commit: Commit, names: list[str]) -> Path:
    """Brings files into the user's own Hub cache, for a command that has no work folder. Returns their folder."""
    with _explaining(commit.source):
        fetched = [hf_hub_download(commit.source, name, revision=commit.commit) for name in names]
    return Path(fetched[0]).parents[names[0].count("/")]


def cached(commit: Commit, name: str) -> Path | None:
    """The file in the user's own Hub cache."""
    found = try_to_load_from_cache(commit.source, name, revision=commit.commit)
    return Path(found).resolve() if isinstance(found, str) else None


def _take_from_cache(original: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    paths.SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=paths.SCRATCH) as scratch:
        digests.link(original, copy := Path(scratch, target.name))
        files.move(copy, target)


def fetch(commit: Commit, names: list[str], folder: Path) -> dict[str, str]:
    """Brings the files into the folder, verified. Returns their SHA-256s."""
    earlier = downloads.earlier(folder)
    for name in names:
        if (path := folder / name).exists():
            made, entry = earlier.get(str(path)), commit.files[name]
            state = made.state(path) if made else State.WHOLE if _verified(path, entry) else _unrecorded(path, entry)
            if state.is_the_users:
                raise records.refusal([(path, state)])
            if state is State.CUT_SHORT:
                path.unlink()
        if not path.exists() and (original := cached(commit, name)):
            _take_from_cache(original, path)
    verified: dict[str, str] = {}
    for again in (False, True):
        wanted = [name for name in names if name not in verified]
        with _explaining(commit.source):
            _download(commit, wanted, folder, bypass_cache=again)
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda name: _verified(folder / name, commit.files[name]), wanted))
        for name, digest in zip(wanted, results, strict=True):
            if digest:
                verified[name] = digest
            else:
                (folder / name).unlink(missing_ok=True)
    if damaged := [name for name in names if name not in verified]:
        raise UserError(
            f"{damaged[0]} of {commit.source} does not match the Hub's hash, on two downloads.",
            "Something on the way damages it. Check any proxy or HF_ENDPOINT mirror, then run again.",
        )
    downloads.note(folder, verified)
    return verified


def _unrecorded(path: Path, entry: dict[str, Any]) -> State:
    """Of a wrong file that no record lists."""
    size = path.stat().st_size
    is_cut_short = not size or (path.suffix in (".safetensors", ".bin") and size < (entry["size"] or 0))
    return State.CUT_SHORT if is_cut_short else State.EDITED


def _download(commit: Commit, names: list[str], folder: Path, bypass_cache: bool) -> None:
    _resume(commit, folder)
    missing = [name for name in names if not (folder / name).exists()]
    if not missing:
        return
    # The library would keep a listing for ever, even one that was masked.
    shutil.rmtree(folder / ".cache" / "huggingface" / "trees", ignore_errors=True)
    progress = console.Progress(
        f"Downloading {commit.source}", sum(commit.files[name]["size"] or 0 for name in missing)
    )

    class Meter(tqdm):
        """snapshot_download keeps several bars; the one that counts bytes on disk feeds ours."""

        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts = options.get("desc", "").startswith("Reconstructing")
            options.pop("name", None)
            options.update(mininterval=60, file=io.StringIO())
            super().__init__(*args, **options)

        def update(self, n: float | None = 1) -> None:
            if self.counts:
                progress.add(n or 0)

    Meter.set_lock(threading.RLock())  # its own is for processes, and starts one more to keep track of it
    snapshot_download(
        commit.source,
        revision=commit.commit,
        local_dir=folder,
        allow_patterns=missing,
        force_download=bypass_cache,
        tqdm_class=Meter,
    )


def _resume(commit: Commit, folder: Path) -> None:
    """Finishes the files that a killed run began, which snapshot_download would start again from nothing."""
    for partial in list((folder / ".cache").rglob("*.incomplete")):
        for name, entry in commit.files.items():
            if (digest := _hash(entry, "sha256")) and digest in partial.name and not (folder / name).exists():
                url, size = hf_hub_url(commit.source, name, revision=commit.commit), entry["size"]
                console.say(f"Resuming {name} of {commit.source} at {console.size(partial.stat().st_size)}")
                with partial.open("ab") as file:
                    if file.tell() < size:
                        http_get(url, file, resume_size=file.tell(), headers=build_hf_headers(), expected_size=size)
                partial.replace(folder / name)
                break
        partial.unlink(missing_ok=True)


def _git_hash(content: io.BufferedIOBase, size: int, like: str) -> str:
    """A repository's hashes are SHA-1 or, with 64 digits, SHA-256."""
    algorithm, header = "sha1" if len(like) == 40 else "sha256", b"blob %d\0" % size
    return hashlib.file_digest(content, lambda: hashlib.new(algorithm, header, usedforsecurity=False)).hexdigest()


def _verified(path: Path, entry: dict[str, Any]) -> str | None:
    """Its SHA-256, if the file is what the listing says."""
    if not path.is_file():
        return None
    digest, size = digests.of(path), path.stat().st_size
    if expected := _hash(entry, "sha256"):
        return digest if digest == expected else None
    if not (expected := _hash(entry, "git")):
        return digest if entry["size"] in (None, 0, size) else None
    # With no `lfs` entry, a large file's oid is that of its pointer or, on some mirrors, its plain SHA-256.
    pointer = LFS_POINTER.format(digest, size).encode()
    if expected in (digest, _git_hash(io.BytesIO(pointer), len(pointer), expected)):
        return digest
    with path.open("rb") as file:
        return digest if _git_hash(file, size, expected) == expected else None
