"""Sends a publish folder to the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, constants, errors, get_token
from huggingface_hub import logging as hub_logging
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, get_session, hf_raise_for_status
from huggingface_hub.utils.sha import git_hash

from ggufmake import console, files
from ggufmake.errors import UserError
from ggufmake.hub import checksums
from ggufmake.hub.card_header import Card
from ggufmake.hub.repository import LOG_IN

# The Hub keeps nothing larger in git itself.
LARGEST_BLOB = 10 * 2**20


@dataclass(frozen=True)
class Remote:
    """A repository as it is now. `ours` are the files of the last publication."""

    private: bool
    commit: str | None
    files: dict[str, RepoFile]
    ours: set[str]


@dataclass(frozen=True)
class Changes:
    send: list[str]
    keep: list[str]
    remove: list[str]
    foreign: list[str]  # among those to send, the ones that would replace someone else's file


def why_unreachable() -> str | None:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    return None if get_token() else f"there is no token: {LOG_IN}"


def _without_secrets(text: str) -> str:
    return re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", text.replace(get_token() or "\0", "<token>"))[:400]


@contextmanager
def _explaining(repository: str) -> Iterator[None]:
    """The library's errors and retry warnings hold signed addresses, and can quote the token."""
    hub_logging.set_verbosity(hub_logging.CRITICAL)
    try:
        yield
    except Exception as error:  # the Xet client raises built-in types
        cause: BaseException = error
        while not isinstance(cause, errors.HfHubHTTPError) and cause.__cause__:
            cause = cause.__cause__
        status, said = None, str(error) if type(error) is ValueError else type(error).__name__
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            said = f"{status} {str(error) if type(error) is ValueError else cause.server_message or ''}".strip()
        if status in (401, 403, 404):
            remedy = f"It needs a token that may write to {repository}: {LOG_IN}."
        elif status in (409, 412):
            remedy = "The repository changed meanwhile. Run the command again."
        else:
            remedy = "Run the command again: files that have arrived are not sent twice."
        raise UserError(f"Publishing to {repository} failed ({_without_secrets(said)}).", remedy) from None


def inspect(repository: str) -> Remote | None:
    """None if there is no such repository."""
    api = HfApi()
    with _explaining(repository):
        try:
            info = api.model_info(repository)
        except errors.RepositoryNotFoundError:
            return None
        tree = api.list_repo_tree(repository, revision=info.sha) if info.sha else []
        listing = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
        ours: set[str] = set()
        if checksums.NAME in listing:
            address = f"{api.endpoint}/{repository}/resolve/{info.sha}/{checksums.NAME}"
            response = get_session().get(address, headers=build_hf_headers(), follow_redirects=True)
            hf_raise_for_status(response)
            ours = {checksums.NAME, *checksums.parse(response.text)}
    return Remote(info.private is True, info.sha, listing, ours)


def validate(card: Card, repository: str, remedy: str) -> None:
    """Asks the Hub whether it would take the card's header. The library asks only once every file has gone up."""
    request = {"content": str(Card(card.header)), "repoType": "model"}
    with _explaining(repository):
        response = get_session().post(
            f"{constants.ENDPOINT}/api/validate-yaml", json=request, headers=build_hf_headers()
        )
        if response.status_code != HTTPStatus.BAD_REQUEST:
            hf_raise_for_status(response)
            return
        complaints = [str(error.get("message")) for error in response.json().get("errors", [])]
    raise UserError(f"The Hub refuses the model card's header: {_without_secrets('; '.join(complaints))}", remedy)


def _is_same(entry: RepoFile, path: Path, sha256: str) -> bool:
    if entry.lfs:
        return bool(entry.lfs.sha256 == sha256)
    return path.stat().st_size <= LARGEST_BLOB and entry.blob_id == git_hash(path.read_bytes())


def compare(folder: Path, digests: dict[str, str], remote: Remote | None) -> Changes:
    there, ours = (remote.files, remote.ours) if remote else ({}, set())
    keep = [name for name, sha256 in digests.items() if name in there and _is_same(there[name], folder / name, sha256)]
    send = [name for name in digests if name not in keep]
    remove = sorted(ours & there.keys() - digests.keys())
    return Changes(send, keep, remove, [name for name in send if name in there and name not in ours])


def create(repository: str, private: bool) -> None:
    with _explaining(repository):
        HfApi().create_repo(repository, private=private)


def send(folder: Path, digests: dict[str, str], changes: Changes, repository: str, parent: str | None) -> None:
    """Large files go up one by one, and the Hub keeps each even if a later one fails. One commit shows them all."""
    api, operations = HfApi(), list[Any](CommitOperationDelete(name, is_folder=False) for name in changes.remove)
    if not console.is_interactive():
        disable_progress_bars()
    for name in changes.send:
        if (folder / name).stat().st_size > LARGEST_BLOB and not console.is_interactive():  # a terminal gets a bar
            console.say(f"Sending {name}")
        with _explaining(repository):
            addition = CommitOperationAdd(name, folder / name)
            addition.upload_info.sha256 = bytes.fromhex(digests[name])  # saves a second pass over the file
            api.preupload_lfs_files(repository, [addition])
        operations.append(addition)
    if not (folder / checksums.NAME).exists() or files.sha256(folder / checksums.NAME) != digests[checksums.NAME]:
        raise UserError(f"{folder} was rebuilt during the upload.", "Run the command again.")
    with _explaining(repository):
        api.create_commit(repository, operations, commit_message="Publish with ggufmake", parent_commit=parent)


def address(repository: str) -> str:
    return f"{constants.ENDPOINT}/{repository}"
