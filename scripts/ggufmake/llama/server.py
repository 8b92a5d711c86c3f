"""The command lines of llama-server, and of llama-cli as its client."""

import http.client
import os
import socket
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from ggufmake.errors import UserError
from ggufmake.llama.converter_settings import RANK_POOLING
from ggufmake.llama.runtime import Model

HOST = "127.0.0.1"
# Left alone, llama-server takes the whole trained context and an 8 GB prompt cache, which can fill the memory.
CONTEXT = 8192
PROMPT_CACHE_MB = 1024
BEYOND_LOOPBACK = ("--host", "--connect", "--connect-code")


def refuse_exposure(arguments: list[str]) -> None:
    for argument in arguments:
        if argument.replace("_", "-").partition("=")[0] in BEYOND_LOOPBACK:
            raise UserError(
                f"ggufmake listens only on {HOST}, so it does not pass on {argument}.",
                "To reach it from another machine, use an SSH tunnel or a proxy that asks for a password.",
            )


def free_port(wanted: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, wanted))
        except (OSError, OverflowError) as error:
            raise UserError(f"Port {wanted} cannot be used: {error}.", "Choose another with --port.") from None
        return int(probe.getsockname()[1])


def model_options(
    model: Model, file: Path, context: int | None, adapter: Path | None, projector: Path | None
) -> list[str]:
    architecture = model.metadata("general.architecture")
    length = str(context or min(CONTEXT, int(model.metadata(f"{architecture}.context_length") or CONTEXT)))
    options = ["--model", str(file), "--alias", file.stem, "--ctx-size", length]
    if projector:
        options += ["--mmproj", str(projector)]
    if adapter:
        options += ["--lora", '"' + str(adapter).replace('"', '""') + '"']  # it takes a row of CSV
    if model.embeds:  # an encoder takes each text in one batch
        options += ["--embeddings", "--batch-size", length, "--ubatch-size", length]
        if (pooling := model.metadata(f"{architecture}.pooling_type")) == str(RANK_POOLING):
            options.append("--reranking")
        elif pooling in (None, "0"):
            options += ["--pooling", "mean"]
    return options


def command(programs: Path, options: list[str], port: int) -> list[str]:
    """By default any web page may call the server. `localhost` refuses them all."""
    guards = ["--cors-origins", "localhost", "--offline", "--no-ui", "--cache-ram", str(PROMPT_CACHE_MB)]
    return [str(programs / "llama-server"), *guards, *options, "--host", HOST, "--port", str(port)]


def _environment() -> dict[str, str]:
    """Variables meant for another server could turn on its shell tools, open a tunnel or move the port."""
    return {key: value for key, value in os.environ.items() if not key.startswith(("LLAMA_ARG_", "AIP_"))}


def become(program: list[str]) -> NoReturn:
    os.execve(program[0], program, _environment())


def _is_ready(port: int) -> bool:
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(HOST, port, 5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == http.HTTPStatus.OK
    return False


def become_chat(programs: Path, options: list[str], system: str | None) -> NoReturn:
    """llama-cli would start a server of its own, with no way to keep web pages out, so it is given ours."""
    port, environment = free_port(), _environment()
    environment.pop("LLAMA_API_KEY", None)  # the client cannot send one
    with tempfile.TemporaryFile() as log:
        # In sessions of their own, so that Ctrl-C ends just the reply.
        server = subprocess.Popen(
            command(programs, options, port), env=environment, stdout=log, stderr=log, start_new_session=True
        )
        # The pipe closes however this process ends, before or after it has become the client.
        reading, writing = os.pipe()
        os.set_inheritable(writing, True)
        subprocess.Popen(["sh", "-c", 'read _; kill "$0" 2>&-', str(server.pid)], stdin=reading, start_new_session=True)
        while not _is_ready(port):
            if server.poll() is not None:
                log.seek(0)
                tail = "\n".join(log.read().decode(errors="replace").splitlines()[-8:])
                raise UserError(f"llama-server stopped:\n{tail}", "Check the file and the options, or lower --context.")
            time.sleep(0.05)
    client = [str(programs / "llama-cli"), "--server-base", f"http://{HOST}:{port}"]
    become([*client, *(["--system-prompt", system] if system else [])])
