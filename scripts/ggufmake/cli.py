"""ggufmake: Snakemake with this workflow, from any folder.

  ggufmake [SNAKEMAKE OPTIONS] [TARGET...]       build targets, or everything in the config
  ggufmake quantize SOURCE [TYPE...] [OPTIONS]   build and try a Hub model or a folder, with no config
  ggufmake init [FILE]                           write a commented config to start from
  ggufmake refresh [MODEL...]                    move models that follow a branch to its newest commit
  ggufmake pick MODEL --memory 6GB               find and build the best type within a limit
  ggufmake status                                show what exists, what is stale and why, and the disk used
  ggufmake clean                                 free intermediates, leaving finished files fresh
  ggufmake verify FILE...                        check files against their manifests
  ggufmake rebuild MANIFEST                      make the same bytes again, in an empty folder
  ggufmake serve FILE                            start an OpenAI-compatible server on loopback
  ggufmake chat FILE                             talk to a file in the terminal
  ggufmake publish MODEL                         upload a model's publish folder to the Hub

Targets:
  models/gguf/MODEL.gguf                         the unquantized file
  models/gguf/MODEL-TYPE.gguf                    a quantized file, such as MODEL-q4_k_m.gguf
  models/reports/MODEL/summary.txt               every configured type of a model, inspected and tried
  models/reports/MODEL/index.html                their size, speed and quality, on one page
  models/publish/MODEL/SHA256SUMS                a folder of files ready to ship, with a model card
  test_llama_cpp                                 llama.cpp's own quantization tests

Common options are -n (dry run), -j CORES and --configfile FILE. `snakemake --help` lists them all.
"""

import importlib
import sys

from ggufmake import __version__, paths
from ggufmake.errors import UserError


def main() -> None:
    first, *rest = sys.argv[1:] or [""]
    try:
        if first in ("-h", "--help"):
            print(__doc__)
        elif first == "--version":
            print(__version__)
        elif first.isalpha() and f"{first}.py" in [path.name for path in (paths.PACKAGE / "commands").iterdir()]:
            importlib.import_module(f"ggufmake.commands.{first}").main(rest)
        else:
            from ggufmake.run import launch

            launch.become_snakemake(sys.argv[1:])
    except UserError as error:
        sys.exit(f"ggufmake error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
