"""The `ggufmake` command: one of our own commands, or else Snakemake with this workflow."""

import sys

import click

from ggufmake import __version__, console, imports
from ggufmake.commands import options
from ggufmake.errors import ending_the_run, near

COMMANDS = (
    "quantize",
    "init",
    "refresh",
    "pick",
    "status",
    "clean",
    "check",
    "inspect",
    "compare",
    "verify",
    "rebuild",
    "serve",
    "chat",
    "publish",
)
# These run the workflow behind the scenes. quantize and rebuild pass any option on to it.
BUILDING_COMMANDS = ("refresh", "pick", "serve", "chat", "publish")


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            raise click.NoSuchCommand(cmd_name, possibilities=[*filter(None, [near(cmd_name, COMMANDS)])], ctx=ctx)
        command = getattr(imports.without_collecting(f"ggufmake.commands.{cmd_name}"), cmd_name)
        return options.verbose(command) if cmd_name in BUILDING_COMMANDS else command


@click.group("ggufmake", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def commands() -> None:
    """With no command, `ggufmake [SNAKEMAKE OPTIONS] [TARGET...]` builds the targets, or everything in the config.

    \b
    models/gguf/MODEL.gguf            the unquantized file
    models/gguf/MODEL-TYPE.gguf       a quantized file, as MODEL-q4_k_m.gguf
    models/reports/MODEL/summary.txt  every configured type, built and tried
    models/reports/MODEL/index.html   their size, speed and quality
    models/publish/MODEL/SHA256SUMS   a folder that is ready to ship
    test_llama_cpp                    llama.cpp's own quantization tests

    The paths of the files go to standard output. Common options are -n (what would be made, and why), -j CORES,
    --configfile FILE, --json and --verbose (Snakemake's own output). `snakemake --help` lists the others.
    """


@ending_the_run()
def main() -> None:
    first = next(iter(sys.argv[1:]), "")
    try:
        # `all` is the only target that is a plain word.
        if first in ("-h", "--help", "--version") or (first.isalpha() and first != "all"):
            commands(prog_name="ggufmake")
        else:
            imports.without_collecting("ggufmake.driver.launch").become_snakemake(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        console.silence(sys.stdout)
        sys.exit(1)


if __name__ == "__main__":
    main()
