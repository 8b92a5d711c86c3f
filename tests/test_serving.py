import os
import pty
import re
import select
import socket
import time
from contextlib import suppress

import openai
import psutil
import pytest

from serving import serving

FILE = "models/gguf/tiny-q4_k_m.gguf"
QUESTION = [{"role": "user", "content": "Hello"}]
PATIENCE = 900  # seconds before a hang is a failure


def listening(process):
    return {tuple(link.laddr) for link in process.net_connections() if link.status == psutil.CONN_LISTEN}


def test_serve_builds_a_missing_file_and_answers_the_openai_client(built):
    with serving(built, "models/gguf/tiny-q8_0.gguf") as (client, _):
        assert [model.id for model in client.models.list()] == ["tiny-q8_0"]
        request = {"model": "tiny-q8_0", "messages": QUESTION, "max_tokens": 8, "temperature": 0}
        request["extra_body"] = {"grammar": "root ::= [a-z]+"}  # random weights would break UTF-8
        reply = client.chat.completions.create(**request)
        chunks = client.chat.completions.create(**request, stream=True)
        assert reply.choices[0].message.content and reply.usage.completion_tokens == 8
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
    assert built.json("models/gguf/tiny-q8_0.json")["type"] == "q8_0"


def test_a_source_is_served_at_the_type_that_follows_it(built, tiny):
    (built / "config.yaml").unlink()
    with serving(built, f"{tiny}:Q4_0") as (client, _):
        assert [model.id for model in client.models.list()] == ["tiny-q4_0"]


def test_a_file_is_served_from_any_folder_and_only_to_programs_on_this_machine(_converted, work):
    (work / "config.yaml").write_text("belongs: to another program")
    work.env |= {"LLAMA_ARG_PORT": "1", "LLAMA_ARG_TOOLS": "get_info"}
    with serving(work, _converted / FILE, "--context", "512") as (client, process):
        assert listening(process) == {("127.0.0.1", client.base_url.port)}
        with pytest.raises(openai.PermissionDeniedError):
            client.models.list(extra_headers={"Origin": "http://127.0.0.1:1"})
        root = str(client.base_url).removesuffix("/v1/")
        with pytest.raises(openai.APIStatusError):
            client.get(f"{root}/tools", cast_to=object)
        assert client.get(f"{root}/props", cast_to=object)["default_generation_settings"]["n_ctx"] == 512
    assert [path.name for path in work.path.iterdir()] == ["config.yaml"]


def test_serve_explains_what_it_cannot_do(_converted, work):
    (work / "notes.gguf").write_text("text")
    assert "is not a GGUF file" in work.refuse("serve", "--port", "0", "notes.gguf")
    assert "does not exist" in work.refuse("serve", "--port", "0", "absent.gguf")
    assert "listens only on 127.0.0.1" in work.refuse("serve", "absent.gguf", "--", "--host", "127.0.0.2")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot be used" in work.refuse("serve", _converted / FILE, "--port", taken.getsockname()[1])


def read_until(terminal, text):
    seen = b""
    while text.encode() not in seen:
        assert select.select([terminal], [], [], PATIENCE)[0], seen
        try:
            seen += os.read(terminal, 4096)
        except OSError:
            pytest.fail(f"The chat ended with {seen!r}")
    return seen.decode(errors="replace")


@pytest.mark.parametrize("ending", ["/exit", "kill"])
def test_chat_replies_in_a_terminal_and_leaves_no_server_behind(_converted, work, ending):
    terminal, seat = pty.openpty()
    script = ("--", "--grammar", 'root ::= "scripted reply"', "--predict", "20")
    process = work.start("chat", _converted / FILE, *script, stdin=seat, stdout=seat, stderr=seat)
    os.close(seat)
    try:
        read_until(terminal, "\n> ")
        children = psutil.Process(process.pid).children()
        assert {host for child in children for host, _ in listening(child)} == {"127.0.0.1"}
        os.write(terminal, b"Hello\n")
        assert "scripted reply" in re.sub(r"\x1b\[[\d;]*m", "", read_until(terminal, "\n> "))
        if ending == "/exit":
            os.write(terminal, b"/exit\n")
            assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
    deadline = time.monotonic() + PATIENCE
    for child in children:
        with suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)
