"""Renders a source's chat template as transformers does. Jinja's sandbox has no limits, so we set them."""

import multiprocessing
import resource
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil
from transformers.utils.chat_template_utils import render_jinja_template

from ggufmake.errors import UserError

MOST_SECONDS = 5
MOST_MEMORY = 10**9
MOST_CHARACTERS = 10**6


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    tools: list[dict[str, Any]] | None = None

    @property
    def variables(self) -> dict[str, Any]:
        tools = {"tools": self.tools} if self.tools else {}
        return {"messages": self.messages, "add_generation_prompt": self.add_generation_prompt, **tools}


@dataclass(frozen=True)
class Rejection:
    """Many templates rightly reject some conversations, such as one with a system message."""

    reason: str


def _render_within_limits(
    template: str, conversations: list[Conversation], variables: dict[str, str], sender: Connection
) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    with suppress(ValueError):  # macOS refuses it, and a scheduler may have set a lower one
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MOST_MEMORY,) * 2)
    results: list[str | Rejection] = []
    for conversation in conversations:
        given = conversation.variables | variables
        try:
            text = render_jinja_template([given.pop("messages")], chat_template=template, **given)
        except MemoryError:
            return
        except Exception as error:
            results.append(Rejection(f"{type(error).__name__}: {error}"))
            continue
        if len(text[0][0]) > MOST_CHARACTERS:
            return
        results.append(text[0][0])
    sender.send(results)


def render(template: str, conversations: list[Conversation], variables: dict[str, str]) -> list[str | Rejection]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    arguments = (template, conversations, variables, sender)
    child = multiprocessing.get_context("fork").Process(target=_render_within_limits, args=arguments)
    child.start()
    sender.close()
    try:
        return list(receiver.recv())
    except EOFError:
        raise UserError(
            f"On a few short chats, the chat template passes a limit: {MOST_SECONDS} s, {MOST_MEMORY / 1e9:.0f} GB of "
            f"memory, or {MOST_CHARACTERS:,} characters of output.",
            "Give the model's entry a `chat_template` that ends.",
        ) from None
    finally:
        child.join()
