"""Finds the tree that the config's `llama_cpp.source` names. A work folder stays at one commit of a git source."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ggufmake import console, files, paths
from ggufmake.config import GitSource
from ggufmake.errors import UserError
from ggufmake.llama import tree as trees
from ggufmake.llama.tree import PINNED, Tree

Setting = str | GitSource | None
ALL_BRANCHES_AND_TAGS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")


def _note(source: str | GitSource) -> Path:
    return paths.TREES / f"{files.digest(source if isinstance(source, str) else source.model_dump())}.json"


def remembered(source: Setting) -> Tree | None:
    """The tree of this work folder's last run."""
    with suppress(OSError, UserError, TypeError):
        return Tree(**files.read_json(_note(source))) if source else PINNED
    return None


def remember(source: Setting, tree: Tree) -> None:
    if source and remembered(source) != tree:
        files.write_json(_note(source), asdict(tree))


def find(source: Setting) -> Tree:
    if not source:
        return PINNED
    earlier = remembered(source)
    if isinstance(source, GitSource):
        if earlier and earlier.is_cached:
            return earlier
        return fetch(source.git, earlier.commit if earlier and earlier.commit else source.revision)
    if Path(source).is_dir():
        return trees.take(Path(source), os.path.abspath(source), _commit_in(Path(source)))
    if earlier and earlier.is_cached:  # as with a model's source, to delete the folder changes nothing
        return earlier
    raise UserError(
        f"llama_cpp.source: {source} is not a folder.",
        "Name a llama.cpp checkout, or a repository as {git: URL, revision: REF}.",
    )


def _git(repository: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    # Under a git hook, the caller's GIT_DIR and the like would send these commands to its repository.
    inherited = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    return subprocess.run(
        ["git", "-C", str(repository), "-c", "core.autocrlf=false", *arguments],
        env=environment | {"GIT_TERMINAL_PROMPT": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def _commit_in(folder: Path) -> str | None:
    """None unless the folder is a checkout of just that commit."""
    if not (folder / ".git").exists() or not shutil.which("git"):
        return None
    if _git(folder, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no").stdout:
        return None
    return _git(folder, "rev-parse", "--verify", "--quiet", "HEAD").stdout.strip() or None


def _fetch_commit(mirror: Path, url: str, revision: str) -> str:
    name = "FETCH_HEAD"
    if _git(mirror, "fetch", "--depth=1", "--", url, revision).returncode:
        # A server takes only whole names, so a shortened commit must be looked up in the history.
        deepen = ["--unshallow"] if (mirror / "shallow").exists() else []
        if (result := _git(mirror, "fetch", "--prune", *deepen, "--", url, *ALL_BRANCHES_AND_TAGS)).returncode:
            raise UserError(
                f"git could not fetch {url}:\n{result.stderr.strip()[-600:]}",
                "Check `llama_cpp.source` and the network. For a private repository, set up a key or a git credential.",
            )
        name = revision
    if commit := _git(mirror, "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}").stdout.strip():
        return commit
    raise UserError(f"{url} has no revision {revision}.", "Name a branch, a tag, a commit, or pull/NUMBER/head.")


def fetch(url: str, revision: str) -> Tree:
    """The tree that a revision names now."""
    if not shutil.which("git"):
        raise UserError("git was not found, and `llama_cpp.source` needs it.", "Install git, or name a folder.")
    url = Path(url).resolve().as_uri() if Path(url).exists() else url
    mirror = paths.cache() / f"git-{files.digest(url)}"
    with files.locked(mirror.with_suffix(".lock"), "Waiting for another run to fetch llama.cpp"):
        if not mirror.is_dir():
            console.say(f"Fetching llama.cpp from {url}")
        _git(paths.cache(), "init", "--bare", mirror.name)
        for leftover in mirror.glob("*.lock"):  # of a git that was killed
            leftover.unlink()
        commit = _fetch_commit(mirror, url, revision)
        known = mirror / "trees" / commit
        if known.exists() and (tree := Tree(**files.read_json(known))).is_cached:
            return tree
        with tempfile.TemporaryDirectory(dir=paths.cache()) as scratch:
            if (result := _git(mirror, f"--work-tree={scratch}", "checkout", "--force", commit, "--", ".")).returncode:
                raise UserError(f"git could not check out {url}:\n{result.stderr.strip()}", "Check the free space.")
            tree = trees.take(Path(scratch), url, commit)
        files.write_json(known, asdict(tree))
    return tree
