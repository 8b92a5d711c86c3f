from typing import Any

import click

from ggufmake import console
from ggufmake.commands import serving
from ggufmake.errors import UserError
from ggufmake.llama import server


@serving.command
@click.option("--system", help="A system message.")
def chat(system: str | None, **given: Any) -> None:
    """Talk to a file in the terminal, after building whatever is missing."""
    ready = serving.prepare(serving.ServerRequest(**given))
    if ready.embeds:
        raise UserError(f"{ready.name} makes embeddings, not text.", "`ggufmake serve` offers /v1/embeddings.")
    console.say(f"Loading {ready.name}")
    server.become_chat(ready.programs, ready.options, system)
