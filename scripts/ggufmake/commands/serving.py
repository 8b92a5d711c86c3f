"""What `serve` and `chat` share: their options, and building what is missing."""

import io
import os
import re
from collections.abc import Callable, Sequence
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ggufmake import console, manifest, paths
from ggufmake.commands import any_gguf, options, unconfigured
from ggufmake.driver import launch
from ggufmake.errors import UserError
from ggufmake.llama import server
from ggufmake.llama.runtime import Model


@dataclass(frozen=True)
class Ready:
    name: str
    programs: Path
    options: list[str]
    embeds: bool


@dataclass(frozen=True)
class ServerRequest:
    named: str
    adapter: Path | None
    context: int | None
    config_files: tuple[Path, ...]
    cores: int | None
    passed: tuple[str, ...]

    def __post_init__(self) -> None:
        server.refuse_exposure(list(self.passed))


def command(function: Callable[..., None]) -> click.Command:
    """Gives a command the options of a ServerRequest."""
    shared: list[Callable[[Any], Any]] = [
        click.argument("named", metavar="FILE|SOURCE[:TYPE]"),
        click.option("--adapter", type=options.PATH, help="A GGUF adapter to apply, which may be a target too."),
        click.option(
            "--context", type=click.IntRange(min=1), help=f"In tokens; by default the model's, up to {server.CONTEXT}."
        ),
        options.config_files,
        options.cores,
        options.passed_on,
    ]
    for decorate in reversed(shared):
        function = decorate(function)
    epilog = (
        "FILE is any GGUF, or a target such as models/gguf/MODEL-q4_k_m.gguf. SOURCE is a Hub id, a folder or a model"
        " of the config, and TYPE by default the first in `quants`. All after -- goes to llama-server."
    )
    return click.command(epilog=epilog)(function)


def _require(file: Path, config_files: list[Path], cores: int | None) -> None:
    if not file.exists():
        folder = any_gguf.work_folder(file)
        if not folder or not folder.is_dir():
            raise UserError(f"{file} does not exist.", f"Name a GGUF file, or a target in {paths.GGUF}/.")
        with chdir(folder):
            launch.make([file.relative_to(folder)], launch.options(config_files, cores))
    if file.is_file():
        with file.open("rb") as stream:
            if stream.read(4) == b"GGUF":
                return
    raise UserError(f"{file} is not a GGUF file.", "Name a .gguf file or, of a split one, the first part.")


def _file_meant(request: ServerRequest) -> tuple[Path, Sequence[Path]]:
    """The GGUF, which may be yet to build, and the configs to build it with."""
    if request.named.lower().endswith(".gguf") or Path(request.named).is_file():
        return Path(request.named), request.config_files
    with_type = re.fullmatch(r"(.+):([\w.]+)", request.named)
    source, *types = with_type.groups() if with_type else [request.named]
    if request.passed and not request.passed[0].startswith("-"):
        raise UserError(
            f"{request.passed[0]} is no option.", f"A type goes after a colon: {source}:{request.passed[0]}"
        )
    chosen = unconfigured.model_named(source, request.config_files, types)
    if not chosen.quants or (types and len(chosen.quants) > 1):
        raise UserError(f"Name one type of {chosen.name}.", f"For example: {source}:q4_k_m")
    file = Path(paths.QUANT.format(model=chosen.name, quant=chosen.quants[0]))
    launch.make([file], launch.options(chosen.config_files, request.cores))
    return file, chosen.config_files


def prepare(request: ServerRequest) -> Ready:
    meant, configs = _file_meant(request)
    file, adapter = Path(os.path.abspath(meant)), request.adapter and Path(os.path.abspath(request.adapter))
    config_files = [path.absolute() for path in configs]
    for path in filter(None, (file, adapter)):
        _require(path, config_files, request.cores)
    build = any_gguf.build_for(file, config_files, request.cores)
    with redirect_stdout(io.StringIO()):  # the compiler's lines; progress and errors still show
        build.bin("library")
        programs = build.bin("server")
    try:
        model = Model(build, file, vocab_only=True)
    except UserError as error:
        remedy = "Name a whole model or the first part of a split one, and any adapter with --adapter."
        raise UserError(str(error).rpartition("\n")[0], remedy) from None
    with model:
        model.require_plain_decoder("serve")
        if not model.embeds and not model.metadata("tokenizer.chat_template"):
            console.say(f"{file.name} has no chat template. llama.cpp will use ChatML, which the model may not know.")
        threads = ["--threads", str(request.cores)] if request.cores else []
        own = server.model_options(model, file, request.context, adapter, manifest.projector_beside(file))
        return Ready(file.name, programs, [*own, *threads, *request.passed], model.embeds)
