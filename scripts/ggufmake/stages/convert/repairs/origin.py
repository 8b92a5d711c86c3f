"""Names the repositories that a file was made from, in GGUF's standard keys. A folder's path is private."""

from ggufmake.llama.converter import Conversion
from ggufmake.source.snapshot import Snapshot

HUB = "https://huggingface.co"


def _addresses(prefix: str, snapshot: Snapshot) -> dict[str, str | int]:
    repository = f"{HUB}/{snapshot.source}"
    return {f"{prefix}url": f"{repository}/tree/{snapshot.commit}", f"{prefix}repo_url": repository}


def keys(source: Snapshot, parents: list[Snapshot]) -> dict[str, str | int]:
    found = _addresses("general.source.", source) if source.commit else {}
    public = [parent for parent in parents if parent.commit]
    found |= {"general.base_model.count": len(public)} if public else {}
    for number, parent in enumerate(public):
        prefix, (owner, _, name) = f"general.base_model.{number}.", parent.source.rpartition("/")
        found |= {f"{prefix}name": name} | ({f"{prefix}organization": owner} if owner else {})
        found |= _addresses(prefix, parent)
    return found


def settle(conversion: Conversion, source: Snapshot, merged: Snapshot | None) -> None:
    """A merged model is a new one. Its parents are the source and the adapter, not those on the source's card."""
    for key in conversion.names("general.base_model.") if merged else ():
        conversion.set(key, None)
    for key, value in keys(source, [source, merged] if merged else []).items():
        conversion.set(key, value)
