from pathlib import Path

import click

from ggufmake import config, console, paths
from ggufmake.commands import options
from ggufmake.driver import configuring, launch, publishing
from ggufmake.errors import UserError
from ggufmake.hub import checksums, upload
from ggufmake.hub.card_header import Card


def _with_destination(config_files: tuple[Path, ...], model: str, repository: str) -> list[str]:
    """Options for a run in which the model's `publish_to` is this, since the card's links and commands name it."""
    settings = config.merged([config.SHIPPED, *config.in_force(config_files)])
    models = {str(name): entry for name, entry in settings["models"].items()}
    entry = {"source": models[model]} if isinstance(models[model], str) else models[model]
    return launch.as_options(settings | {"models": models | {model: entry | {"publish_to": repository}}})


def _validate_card(folder: Path, repository: str) -> None:
    card = Card.read(folder / "README.md")
    if not upload.why_unreachable():
        remedy = "Nothing was uploaded. Correct the key in the header of a `card_text` file, or of your own README.md."
        upload.validate(card, repository, remedy)


def _inspect(repository: str, dry_run: bool, public: bool) -> upload.Remote | None:
    if reason := upload.why_unreachable():
        if dry_run:
            return None
        raise UserError(f"The Hub cannot be asked, as {reason}.", "Put that right, or look first with --dry-run.")
    remote = upload.inspect(repository)
    if remote and not remote.private and not public:
        raise UserError(f"{repository} exists and is public.", "Pass --public to write to it, or name another.")
    return remote


def _describe(folder: Path, changes: upload.Changes, destination: str) -> str:
    sizes = {name: (folder / name).stat().st_size for name in changes.send}
    lines = [f"{folder} -> {destination}"]
    lines += [f"  send    {name} ({console.size(size) if size > 1e5 else f'{size} B'})" for name, size in sizes.items()]
    lines += [f"  keep    {name}" for name in changes.keep]
    lines += [f"  remove  {name}" for name in changes.remove]
    return "\n".join(lines)


@click.command()
@click.argument("model")
@click.option("--to", metavar="OWNER/NAME", help="The repository; by default the model's `publish_to`.")
@click.option("--public", is_flag=True, help="Create it public, or write to one that is public.")
@click.option("--overwrite", is_flag=True, help="Replace files there that ggufmake did not publish.")
@options.dry_run
@options.as_json
@options.config_files
@options.cores
def publish(
    model: str,
    to: str | None,
    public: bool,
    overwrite: bool,
    dry_run: bool,
    as_json: bool,
    config_files: tuple[Path, ...],
    cores: int | None,
) -> None:
    """Bring a model's publish folder up to date, and upload it to the Hugging Face Hub."""
    entry = configuring.load(config_files).entry(model)
    repository, folder = publishing.repository(model, to or entry.publish_to), Path(paths.PUBLISH.format(model=model))
    _inspect(repository, dry_run, public)  # a refusal should not wait for the build
    settings = launch.options(config_files, None)
    if repository != entry.publish_to:
        settings = _with_destination(config_files, model, repository)
    launch.make([folder / checksums.NAME], [*settings, *launch.options((), cores)])
    _validate_card(folder, repository)
    digests = checksums.verified(folder)
    remote = _inspect(repository, dry_run, public)
    changes = upload.compare(folder, digests, remote)
    private = remote.private if remote else not public
    state = f"{'existing' if remote else 'new'}, {'private' if private else 'public'}"
    if reason := upload.why_unreachable():
        state = f"not asked, as {reason}"
    console.say(_describe(folder, changes, f"{repository} ({state})"))
    if changes.foreign and not overwrite:
        raise UserError(
            f"{repository} has its own {', '.join(changes.foreign)}, which ggufmake did not publish.",
            "Pass --overwrite to replace that, or name another repository.",
        )
    if dry_run:
        console.say("This was a dry run: nothing was sent.")
    elif changes.send or changes.remove:
        if not remote:
            upload.create(repository, private)
        upload.send(folder, digests, changes, repository, remote.commit if remote else None)
        console.say(f"Published to {upload.address(repository)}, which is {'private' if private else 'public'}.")
    else:
        console.say(f"{repository} is up to date.")
    if as_json:
        destination = {"repository": repository, "address": upload.address(repository), "private": private}
        moves = {"send": changes.send, "keep": changes.keep, "remove": changes.remove}
        console.print_json({**destination, "folder": folder, "dry_run": dry_run, **moves})
