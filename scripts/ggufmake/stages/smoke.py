"""Stage: tries a file the way a user would."""

from pathlib import Path

import numpy as np

from ggufmake import console, files, manifest
from ggufmake.config import Prompt
from ggufmake.errors import UserError
from ggufmake.llama import retrieval, template
from ggufmake.llama.build import Build
from ggufmake.llama.jinja_engine import TemplateError
from ggufmake.llama.runtime import Model, finite
from ggufmake.measurements import Answer, Relevance, Similarities, SmokeTest

SEED = 1
DEFAULT_CHAT = "Explain in two sentences why the sky is blue."
DEFAULT_TEXT = "The sky is blue because"
SENTENCES = ("A cat is sleeping on the sofa.", "A kitten naps on the couch.", "Interest rates rose again in March.")
QUERY = "Where is the cat sleeping?"
LARGER = "Try a type with more bits, or change the model's `prompts`."


def _tokens(build: Build, model: Model, prompt: Prompt) -> list[int]:
    if prompt.text:
        text = prompt.text
    elif model.metadata("tokenizer.chat_template"):
        try:
            text = template.render(build, model, [{"role": "user", "content": prompt.chat}])
        except TemplateError as error:
            raise UserError(f"The chat template failed: {error}", "Use a `text` prompt.") from None
    else:
        raise UserError("A `chat` prompt needs a chat template.", "Give the model a `chat_template`, or use `text`.")
    return model.prompt_tokens(text)


def _reply(build: Build, model: Model, name: str, prompt: Prompt) -> Answer:
    tokens, shown = _tokens(build, model, prompt), prompt.text or prompt.chat or ""
    room = (model.context_length or 1 << 20) - len(tokens)
    if room < 1:
        raise UserError(f"A prompt has {len(tokens)} tokens; {name} takes {model.context_length}.", "Shorten it.")
    limit = min(prompt.max_tokens, room)
    try:
        reply = model.generate(tokens, limit, prompt.temperature, SEED, console.Progress(f"Trying {name}", limit))
    except FloatingPointError:
        raise UserError(f"{name} gives logits that are not finite for {shown!r}.", LARGER) from None
    if not reply.text.strip():
        raise UserError(f"{name} gave no output for {shown!r}.", LARGER)
    if prompt.expect and prompt.expect.casefold() not in reply.text.casefold():
        raise UserError(f"{name} answered {shown!r} with {reply.text!r}, which lacks {prompt.expect!r}.", LARGER)
    return {
        "prompt": shown,
        "expect": prompt.expect,
        "text": reply.text,
        "tokens": reply.tokens,
        "tokens_per_second": reply.tokens_per_second,
        "stopped": reply.stopped,
    }


def _similarities(model: Model, name: str) -> Similarities:
    vectors = np.array([model.embedding(model.tokenize(sentence, add_special=True)) for sentence in SENTENCES])
    if not finite(vectors) or not vectors.any(axis=1).all():
        raise UserError(f"{name} gives embeddings that are zero or not finite.", LARGER)
    anchor, *others = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    related, unrelated = (round(float(anchor @ other), 4) for other in others)
    # An encoder with no pooling was not trained to place sentences, so it need not pass this.
    if related <= unrelated and model.metadata(f"{model.metadata('general.architecture')}.pooling_type"):
        raise UserError(
            f"{name} puts an unrelated sentence ({unrelated}) nearer than a paraphrase ({related}).", LARGER
        )
    return {"sentences": list(SENTENCES), "dimensions": len(anchor), "related": related, "unrelated": unrelated}


def _relevance(build: Build, gguf: Path) -> Relevance:
    with retrieval.Retriever(build, gguf, for_generation=True) as model:
        pairs = [model.pair(QUERY, document) for document in (SENTENCES[0], SENTENCES[-1])]
        scores = model.pooled(pairs, console.Progress(f"Trying {gguf.name}", len(pairs)))
    related, unrelated = (round(float(score), 4) for score in scores[:, 0])
    if related <= unrelated:
        raise UserError(f"{gguf.name} ranks an unrelated text ({unrelated}) over the answer ({related}).", LARGER)
    return {"related": related, "unrelated": unrelated}


def run(gguf: Path, prompts: list[object], build: Build, output: Path) -> None:
    """Generate from each prompt or, with an embedding model or a reranker, compare some sentences."""
    result: SmokeTest = {"file": gguf.name, "sha256": manifest.read(gguf)["sha256"]}
    with Model(build, gguf, for_generation=True, as_users_would=True) as model:
        if retrieval.reranks(build, model, gguf):
            result["scores"] = _relevance(build, gguf)
        elif model.embeds:
            result["embeddings"] = _similarities(model, gguf.name)
        else:
            default = (
                Prompt(chat=DEFAULT_CHAT) if model.metadata("tokenizer.chat_template") else Prompt(text=DEFAULT_TEXT)
            )
            given = [Prompt.model_validate(prompt) for prompt in prompts]
            result["seed"] = SEED
            result["replies"] = [_reply(build, model, gguf.name, prompt) for prompt in given or [default]]
    files.write_json(output, result)
