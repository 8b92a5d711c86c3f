"""What `serve` and `chat` share: their options, and building what is missing."""

import argparse
import io
import os
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from ggufmake import config, console, paths
from ggufmake.errors import UserError
from ggufmake.llama import server
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.run import launch

GGUF_FOLDER = Path(paths.BASE).parent


@dataclass(frozen=True)
class Ready:
    programs: Path
    options: list[str]
    embeds: bool


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    parser.add_argument("file", type=Path, help="any GGUF, or a target such as models/gguf/MODEL-q4_k_m.gguf")
    parser.add_argument("--adapter", type=Path, help="a GGUF adapter to apply, which may be a target too")
    parser.add_argument("--context", type=int, help=f"in tokens; by default the model's own, up to {server.CONTEXT}")
    parser.add_argument("--configfile", type=Path, action="append", default=[])
    parser.add_argument("-j", "--cores", type=int, help="for building and for generating")
    parser.epilog = "Anything after -- goes to llama-server."
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:cut])
    if min(number for number in (options.context, options.cores, 1) if number is not None) < 1:
        raise UserError("--context and --cores must be at least 1.", "Leave them out to take the defaults.")
    options.passed = arguments[cut + 1 :]
    server.refuse_exposure(options.passed)
    return options


def _work_folder(file: Path) -> Path | None:
    """The folder in which this path is a target."""
    return file.parents[len(GGUF_FOLDER.parts)] if file.parent.match(str(GGUF_FOLDER)) else None


def _require(file: Path, config_files: list[Path], cores: int | None) -> None:
    if not file.exists():
        folder = _work_folder(file)
        if not folder or not folder.is_dir():
            raise UserError(f"{file} does not exist.", f"Name a GGUF file, or a target in {GGUF_FOLDER}/.")
        with chdir(folder):
            launch.make([file.relative_to(folder)], launch.options(config_files, cores))
    if file.is_file():
        with file.open("rb") as stream:
            if stream.read(4) == b"GGUF":
                return
    raise UserError(f"{file} is not a GGUF file.", "Name a .gguf file or, of a split one, the first part.")


def _build(file: Path, config_files: list[Path], cores: int | None) -> Build:
    """Outside a work folder, a config.yaml is some other program's."""
    folder = _work_folder(file) or Path.cwd()
    own = [folder / "config.yaml"] if (folder / "config.yaml").exists() and (folder / paths.WORK).exists() else []
    settings = config.load(config_files or own or [config.SHIPPED])
    return Build(**settings.llama_cpp.model_dump(), threads=cores or os.cpu_count() or 1)


def prepare(options: argparse.Namespace) -> Ready:
    file, adapter = (path and Path(os.path.abspath(path)) for path in (options.file, options.adapter))
    config_files = [path.absolute() for path in options.configfile]
    for path in filter(None, (file, adapter)):
        _require(path, config_files, options.cores)
    build = _build(file, config_files, options.cores)
    with redirect_stdout(io.StringIO()):  # the compiler's lines; progress and errors still show
        build.bin("library")
        programs = build.bin("server")
    try:
        model = Model(build, file, vocab_only=True)
    except UserError as error:
        remedy = "Name a whole model or the first part of a split one, and any adapter with --adapter."
        raise UserError(str(error).rpartition("\n")[0], remedy) from None
    with model:
        if not model.embeds and not model.metadata("tokenizer.chat_template"):
            console.say(f"{file.name} has no chat template. llama.cpp will use ChatML, which the model may not know.")
        threads = ["--threads", str(options.cores)] if options.cores else []
        own = server.model_options(model, file, options.context, adapter)
        return Ready(programs, [*own, *threads, *options.passed], model.embeds)
