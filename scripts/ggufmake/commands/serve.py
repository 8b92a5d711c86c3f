from typing import Any

import click

from ggufmake import console
from ggufmake.commands import serving
from ggufmake.llama import server


@serving.command
@click.option("--port", type=int, default=8080, help="8080 by default; 0 takes any that is free.")
def serve(port: int, **given: Any) -> None:
    """Start llama.cpp's OpenAI-compatible server on loopback, after building whatever is missing."""
    request = serving.ServerRequest(**given)
    server.free_port(port)  # before a build that may be long
    ready = serving.prepare(request)
    port = server.free_port(port)
    console.say(f"Serving {ready.name} at http://{server.HOST}:{port}/v1 once it has loaded. Ctrl-C stops it.")
    server.become(server.command(ready.programs, ready.options, port))
