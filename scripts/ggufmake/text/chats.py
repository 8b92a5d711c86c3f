"""Turns a dataset's chats into the text that a model would see."""

from ggufmake.errors import UserError
from ggufmake.llama import template
from ggufmake.llama.build import Build
from ggufmake.llama.jinja_engine import TemplateError
from ggufmake.llama.runtime import Model
from ggufmake.text.rows import Chat


class ChatRenderer:
    def __init__(self, build: Build, model: Model) -> None:
        self._build, self._model = build, model
        self.rendered = 0
        self._failures: list[str] = []

    def __call__(self, chat: Chat) -> str:
        if not self._model.metadata("tokenizer.chat_template"):
            return "".join(f"{message['content']}\n\n" for message in chat)
        try:
            text = template.render(self._build, self._model, chat, add_generation_prompt=False)
        except TemplateError as error:  # many templates reject an odd chat, and most datasets have some
            self._failures.append(str(error))
            return ""
        self.rendered += 1
        return text

    def require_most(self, location: str) -> None:
        if len(self._failures) > self.rendered:
            raise UserError(
                f"The model's chat template rejects most chats of {location}: {self._failures[0]}",
                "Use chats with the roles that this model knows, or another text.",
            )
