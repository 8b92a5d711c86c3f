"""Talk to a file in the terminal, after building whatever is missing."""

import argparse

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.llama import server
from ggufmake.run import serving


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("ggufmake chat", description=__doc__, allow_abbrev=False)
    parser.add_argument("--system", help="a system message")
    options = serving.parse(parser, arguments)
    ready = serving.prepare(options)
    if ready.embeds:
        raise UserError(f"{options.file.name} makes embeddings, not text.", "`ggufmake serve` offers /v1/embeddings.")
    console.say(f"Loading {options.file.name}")
    server.become_chat(ready.programs, ready.options, options.system)
