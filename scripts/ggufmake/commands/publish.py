"""Bring a model's publish folder up to date, and upload it to the Hugging Face Hub."""

import argparse
from pathlib import Path

from ggufmake import config, console, paths, upload
from ggufmake.errors import UserError
from ggufmake.publish import checksums
from ggufmake.run import launch


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("ggufmake publish", description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--to", metavar="OWNER/NAME", help="the repository; by default the model's `publish_to`")
    parser.add_argument("--public", action="store_true", help="create it public, or write to one that is public")
    parser.add_argument("--overwrite", action="store_true", help="replace files there that ggufmake did not publish")
    parser.add_argument("-n", "--dry-run", action="store_true", help="build the folder, but only list the changes")
    parser.add_argument("--configfile", type=Path, action="append", default=[])
    parser.add_argument("-j", "--cores", type=int, help="for building")
    return parser.parse_args(arguments)


def _repository(options: argparse.Namespace) -> str:
    entry = config.load(options.configfile).entry(options.model)
    name = options.to or entry.publish_to
    if not name or "/" not in name or not config.HUB_ID.fullmatch(name):
        raise UserError(
            f"{name} is not the name of a repository." if name else f"{options.model} has nowhere to go.",
            "Set `publish_to: OWNER/NAME` in the model's entry, or pass --to OWNER/NAME.",
        )
    return str(name)


def _inspect(repository: str, options: argparse.Namespace) -> upload.Remote | None:
    if reason := upload.why_unreachable():
        if options.dry_run:
            return None
        raise UserError(f"The Hub cannot be asked, as {reason}.", "Put that right, or look first with --dry-run.")
    remote = upload.inspect(repository)
    if remote and not remote.private and not options.public:
        raise UserError(f"{repository} exists and is public.", "Pass --public to write to it, or name another.")
    return remote


def _describe(folder: Path, changes: upload.Changes, destination: str) -> str:
    sizes = {name: (folder / name).stat().st_size for name in changes.send}
    lines = [f"{folder} -> {destination}"]
    lines += [f"  send    {name} ({console.size(size) if size > 1e5 else f'{size} B'})" for name, size in sizes.items()]
    lines += [f"  keep    {name}" for name in changes.keep]
    lines += [f"  remove  {name}" for name in changes.remove]
    return "\n".join(lines)


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    repository, folder = _repository(options), Path(paths.PUBLISH.format(model=options.model))
    _inspect(repository, options)  # a refusal should not wait for the build
    launch.make([folder / checksums.NAME], launch.options(options.configfile, options.cores))
    digests = checksums.verified(folder)
    remote = _inspect(repository, options)
    changes = upload.compare(folder, digests, remote)
    private = remote.private if remote else not options.public
    state = f"{'existing' if remote else 'new'}, {'private' if private else 'public'}"
    if reason := upload.why_unreachable():
        state = f"not asked, as {reason}"
    console.say(_describe(folder, changes, f"{repository} ({state})"))
    if changes.foreign and not options.overwrite:
        raise UserError(
            f"{repository} has its own {', '.join(changes.foreign)}, which ggufmake did not publish.",
            "Pass --overwrite to replace that, or name another repository.",
        )
    if options.dry_run:
        console.say("This was a dry run: nothing was sent.")
    elif changes.send or changes.remove:
        if not remote:
            upload.create(repository, private)
        upload.send(folder, digests, changes, repository, remote.commit if remote else None)
        console.say(f"Published to {upload.address(repository)}, which is {'private' if private else 'public'}.")
    else:
        console.say(f"{repository} is up to date.")
