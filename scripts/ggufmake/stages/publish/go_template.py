"""Turns a Jinja chat template into Ollama's Go syntax, by watching what it puts around the messages."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ggufmake.llama.jinja_engine import TemplateError

Messages = list[dict[str, str]]
Render = Callable[[Messages], str]

ROLES = {"s": "system", "u": "user", "a": "assistant"}
MARKER = re.compile(r"Qz(\d)zQ")
JOIN = "\n\n"
TEXTS = (
    "Be brief.",
    'こんにちは。 What is "1 < 2"?',
    "It's true:\n\n{{ 1 & 2 }} \\n",
    "Why?",
    "A longer reply. " * 40 + "Done.",
    "0",
    "Ünï 🙂",
    "Go on",
)
CHECKED = ("u", "su", "uau", "suau", "uauau", "suauauau")


class Inexpressible(Exception):
    """The template does more than put fixed text between the messages."""


@dataclass(frozen=True)
class Layout:
    """The fixed text at each kind of place in a prompt."""

    first_user: str
    first_assistant: str
    user_to_assistant: str
    assistant_to_user: str
    ending: str
    before_system: str
    system_to_user: str
    system_to_assistant: str
    system_is_late: bool = False  # it opens the last user message, not the chat
    limits: tuple[str, ...] = ()

    def render(self, messages: Messages) -> str:
        """What `go` gives for turns that begin and end with the user's."""
        turns = [message["content"] for message in messages if message["role"] != "system"]
        opening = self.first_user
        if messages[0]["role"] == "system":
            system = self.before_system + messages[0]["content"] + self.system_to_user
            if self.system_is_late:
                turns[-1] = system + turns[-1]
            else:
                opening = system
        gaps = [opening, *[self.user_to_assistant, self.assistant_to_user] * (len(turns) // 2)]
        return "".join(gap + turn for gap, turn in zip(gaps, turns, strict=True)) + self.ending

    def go(self) -> str:
        """Ollama gathers system messages into .System, and drops old turns, so either side may speak first."""
        system = f"{_text(self.before_system)}{{{{ $.System }}}}"
        early = [
            '{{- else if and (not $previous) $.System (eq .Role "user") }}' + system + _text(self.system_to_user),
            "{{- else if and (not $previous) $.System }}" + system + _text(self.system_to_assistant),
        ]
        is_last = '{{- if and $.System (eq .Role "user") (eq (len (slice $.Messages $index)) 1) }}'
        late = [is_last + system + _text(self.system_to_user) + "{{ end }}"]
        lines = [
            '{{- $previous := "" }}',
            '{{- range $index, $_ := .Messages }}{{ if eq .Role "user" "assistant" }}',
            "{{- if eq .Role $previous }}" + _text(JOIN),
            *([] if self.system_is_late else early),
            '{{- else if and (not $previous) (eq .Role "user") }}' + _text(self.first_user),
            "{{- else if not $previous }}" + _text(self.first_assistant),
            '{{- else if eq .Role "user" }}' + _text(self.assistant_to_user),
            "{{- else }}" + _text(self.user_to_assistant),
            "{{- end }}",
            *(late if self.system_is_late else []),
            "{{- .Content }}{{ $previous = .Role }}",
            "{{- end }}{{ end }}",
            '{{- if eq $previous "user" }}' + _text(self.ending) + "{{ end }}",
        ]
        return "\n".join(lines)


def _text(text: str) -> str:
    """A Go string. Nothing in it can act as Go, end the Modelfile's quotes, or be dropped by its parser."""

    def escaped(character: str) -> str:
        if character.isprintable() and character not in '"\\':
            return character
        code = ord(character)
        return {"\n": r"\n", "\\": r"\\"}.get(character, f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}")

    return '{{ "' + "".join(map(escaped, text)) + '" }}'


def conversation(roles: str, texts: tuple[str, ...] = TEXTS) -> Messages:
    return [{"role": ROLES[role], "content": text} for role, text in zip(roles, texts, strict=False)]


def _gaps(render: Render, roles: str, order: str = "") -> list[str] | None:
    """The text around the messages, if the template takes them and shows each once, in this order."""
    try:
        pieces = MARKER.split(render(conversation(roles, tuple(f"Qz{n}zQ" for n in range(len(roles))))))
    except TemplateError:
        return None
    return pieces[::2] if "".join(pieces[1::2]) == (order or "0123"[: len(roles)]) else None


def _observe(render: Render) -> tuple[Layout, bool]:
    """The layout, and whether the template has a place for a system message."""
    if not (gaps := _gaps(render, "uau")):
        raise Inexpressible("it does not show each message of a plain chat once")
    first_user, user_to_assistant, assistant_to_user, ending = gaps
    system = _gaps(render, "su")
    before_system, system_to_user = system[:2] if system else (first_user, JOIN)
    late = bool(system and _gaps(render, "suau", "1203"))
    # Where the assistant may not speak first, it answers an empty message.
    opened, opened_with_system = _gaps(render, "au"), _gaps(render, "sau")
    layout = Layout(
        first_user,
        opened[0] if opened else first_user + user_to_assistant,
        user_to_assistant,
        assistant_to_user,
        ending,
        before_system.removeprefix(first_user) if late else before_system,
        system_to_user,
        opened_with_system[1] if opened_with_system else system_to_user + user_to_assistant,
        late,
    )
    return layout, bool(system)


def derive(render: Render) -> Layout:
    """A layout that gives the template's own text for several other conversations, with what it does differently."""
    layout, takes_system = _observe(render)
    limits = [] if takes_system else ["The model has no system role, so a system message opens the first user message."]

    def agrees(messages: Messages) -> bool:
        try:
            return render(messages) == layout.render(messages)
        except TemplateError:
            return False

    for roles in CHECKED:
        if (takes_system or "s" not in roles) and not agrees(conversation(roles)):
            turns = ", ".join(ROLES[role] for role in roles)
            raise Inexpressible(f"the text between its messages is not fixed (with the turns {turns})")
    if not agrees(conversation("uau", (" Hello\n", "\nHi ", " Well \n"))):
        limits.append("The model's own template trims white space around a message, which Ollama cannot do.")
    return replace(layout, limits=tuple(limits))
