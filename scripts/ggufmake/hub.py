"""Everything that talks to the Hugging Face Hub."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url, snapshot_download, try_to_load_from_cache
from huggingface_hub.file_download import hf_hub_download, http_get
from huggingface_hub.utils import build_hf_headers
from tqdm.auto import tqdm

from ggufmake import console, files
from ggufmake.errors import UserError
from ggufmake.source import selection

LOG_IN = "set HF_TOKEN or run `hf auth login`"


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
        elif status == 429:
            message = f"The Hub is rate-limiting requests for {source}.", f"Wait and run again, or {LOG_IN}."
        elif isinstance(cause, OSError) and cause.errno and not status:
            raise
        else:
            message = (
                f"The connection to the Hub failed while fetching {source} ({status or type(cause).__name__}).",
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, then run again: finished files are kept.",
            )
        raise UserError(*message) from None


def resolve(source: str, revision: str) -> Commit:
    with _explaining(source):
        if constants.HF_HUB_OFFLINE and isinstance(
            config := try_to_load_from_cache(source, "config.json", revision=revision), str
        ):
            folder = Path(config).parent
            sizes = {name: {"size": (folder / name).stat().st_size} for name in selection.list_folder(folder)}
            return Commit(source, folder.name, None, sizes)
        api = HfApi()
        info = api.model_info(source, revision=revision)
        listing = {
            entry.path: {"size": entry.size, **({"sha256": entry.lfs.sha256} if entry.lfs else {"git": entry.blob_id})}
            for entry in api.list_repo_tree(source, recursive=True, revision=info.sha)
            if isinstance(entry, RepoFile)
        }
    return Commit(source, str(info.sha), info.safetensors.total if info.safetensors else None, listing)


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


def cached(commit: Commit, name: str) -> Path | None:
    """The file in the user's own Hub cache."""
    found = try_to_load_from_cache(commit.source, name, revision=commit.commit)
    return Path(found).resolve() if isinstance(found, str) else None


def fetch(commit: Commit, names: list[str], folder: Path) -> dict[str, str]:
    """Brings the files into the folder, verified. Returns their SHA-256s."""
    for name in names:
        if not (folder / name).exists() and (original := cached(commit, name)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # across disks, snapshot_download copies it instead
                os.link(original, folder / name)
    digests: dict[str, str] = {}
    for again in (False, True):
        wanted = [name for name in names if name not in digests]
        with _explaining(commit.source):
            _download(commit, wanted, folder, bypass_cache=again)
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda name: _verified(folder / name, commit.files[name]), wanted))
        for name, digest in zip(wanted, results, strict=True):
            if digest:
                digests[name] = digest
            else:
                (folder / name).unlink(missing_ok=True)
    if damaged := [name for name in names if name not in digests]:
        raise UserError(
            f"{damaged[0]} of {commit.source} does not match the Hub's hash, on two downloads.",
            "Something on the way damages it. Check any proxy or HF_ENDPOINT mirror, then run again.",
        )
    return digests


def _download(commit: Commit, names: list[str], folder: Path, bypass_cache: bool) -> None:
    _resume(commit, folder)
    missing = [name for name in names if not (folder / name).exists()]
    if not missing:
        return
    progress = console.Progress(
        f"Downloading {commit.source}", sum(commit.files[name]["size"] or 0 for name in missing)
    )

    class Meter(tqdm):
        """snapshot_download keeps several bars; the one that counts bytes on disk feeds ours."""

        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts = options.get("desc", "").startswith("Reconstructing")
            options.pop("name", None)
            options["mininterval"] = 60
            super().__init__(*args, **options)

        def update(self, n: float | None = 1) -> None:
            if self.counts:
                progress.add(n or 0)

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
            if entry.get("sha256") and entry["sha256"] in partial.name and not (folder / name).exists():
                url, size = hf_hub_url(commit.source, name, revision=commit.commit), entry["size"]
                console.say(f"Resuming {name} of {commit.source} at {console.size(partial.stat().st_size)}")
                with partial.open("ab") as file:
                    if file.tell() < size:
                        http_get(url, file, resume_size=file.tell(), headers=build_hf_headers(), expected_size=size)
                partial.replace(folder / name)
                break
        partial.unlink(missing_ok=True)


def _verified(path: Path, entry: dict[str, Any]) -> str | None:
    if not path.is_file():
        return None
    digest = files.sha256(path)
    if entry.get("sha256"):
        return digest if digest == entry["sha256"] else None
    if len(entry.get("git") or "") == 40:
        header = b"blob %d\0" % path.stat().st_size
        with path.open("rb") as file:
            blob = hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False))
        return digest if blob.hexdigest() == entry["git"] else None
    return digest if entry["size"] in (None, 0, path.stat().st_size) else None
