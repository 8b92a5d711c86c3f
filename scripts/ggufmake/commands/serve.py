"""Start llama.cpp's OpenAI-compatible server on loopback, after building whatever is missing."""

import argparse

from ggufmake import console
from ggufmake.llama import server
from ggufmake.run import serving


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("ggufmake serve", description=__doc__, allow_abbrev=False)
    parser.add_argument("--port", type=int, default=8080, help="8080 by default; 0 takes any that is free")
    options = serving.parse(parser, arguments)
    server.free_port(options.port)  # before a build that may be long
    ready = serving.prepare(options)
    port = server.free_port(options.port)
    console.say(f"Serving {options.file.name} at http://{server.HOST}:{port}/v1 once it has loaded. Ctrl-C stops it.")
    server.become(server.command(ready.programs, ready.options, port))
