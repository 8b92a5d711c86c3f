"""Chats on which a template is rendered twice: plain ones, and ones with tools and reasoning."""

from typing import Any

from ggufmake.source.jinja import Conversation

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": 'こんにちは。 What is "1 < 2"?\n'}
ANSWER = {"role": "assistant", "content": " It's true."}
# Both transformers and llama-server pass reasoning under each of these names.
REASONED = ANSWER | dict.fromkeys(("reasoning_content", "thinking"), "One comes first.")
FUNCTION = {"name": "get_weather", "arguments": {"city": "京都", "days": 2}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call12345", "function": FUNCTION}],
}
RESULT = {"role": "tool", "name": "get_weather", "tool_call_id": "call12345", "content": "Rain."}


def _tools(type_of_days: str | list[str]) -> list[dict[str, Any]]:
    properties = {
        "city": {"type": "string", "description": "Its name, as in 京都."},
        "days": {"type": type_of_days, "description": "How far ahead."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city.", "parameters": parameters}
    return [{"type": "function", "function": function}]


PLAIN = {
    "a question": Conversation([QUESTION]),
    "an answer": Conversation([QUESTION, ANSWER], add_generation_prompt=False),
    "a second question": Conversation([QUESTION, ANSWER, QUESTION]),
    "a system message": Conversation([SYSTEM, QUESTION, ANSWER, QUESTION]),
}
NULLABLE = Conversation([QUESTION], tools=_tools(["integer", "null"]))
WITH_TOOLS = {
    "a tool call": Conversation([QUESTION, CALL, RESULT], tools=_tools("integer")),
    "a nullable parameter": NULLABLE,
}
WITH_REASONING = {"reasoning": Conversation([QUESTION, REASONED, QUESTION, REASONED], add_generation_prompt=False)}


def for_template(template: str) -> dict[str, Conversation]:
    """By what each has. Those that a template cannot tell from plain ones are left out."""
    reasons = "think" in template or "reasoning" in template
    return PLAIN | (WITH_TOOLS if "tool" in template else {}) | (WITH_REASONING if reasons else {})
