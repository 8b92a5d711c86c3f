"""Stage: tries a file the way a user would."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ggufmake import console, files, manifest
from ggufmake.config import Prompt
from ggufmake.errors import UserError
from ggufmake.llama import retrieval, template
from ggufmake.llama.build import Build
from ggufmake.llama.jinja_engine import TemplateError
from ggufmake.llama.multimodal import Medium, MultimodalModel
from ggufmake.llama.runtime import Model, finite
from ggufmake.measurements import Answer, Relevance, Similarities, SmokeTest
from ggufmake.stages.projector import samples

SEED = 1
DEFAULT_CHAT = "Explain in two sentences why the sky is blue."
DEFAULT_TEXT = "The sky is blue because"
DESCRIBE, LISTEN = "Describe this picture in one sentence.", "What can you hear?"
SENTENCES = ("A cat is sleeping on the sofa.", "A kitten naps on the couch.", "Interest rates rose again in March.")
QUERY = "Where is the cat sleeping?"
LARGER = "Try a type with more bits, or change the model's `prompts`."


def _text(build: Build, model: Model, prompt: Prompt, markers: str) -> str:
    """A marker stands where a picture or a sound is to go."""
    if prompt.text:
        return markers + prompt.text
    if not model.metadata("tokenizer.chat_template"):
        raise UserError("A `chat` prompt needs a chat template.", "Give the model a `chat_template`, or use `text`.")
    try:
        return template.render(build, model, [{"role": "user", "content": f"{markers}{prompt.chat}"}])
    except TemplateError as error:
        raise UserError(f"The chat template failed: {error}", "Use a `text` prompt.") from None


def _trials(model: Model, prompts: list[Prompt]) -> Iterator[tuple[Prompt, dict[str, Medium]]]:
    """Each prompt with its media, by name. A sense that no prompt tries gets a sample of ours."""
    is_chat = bool(model.metadata("tokenizer.chat_template"))
    for prompt in prompts or [Prompt(chat=DEFAULT_CHAT) if is_chat else Prompt(text=DEFAULT_TEXT)]:
        yield prompt, {Path(path).name: Path(path) for path in (prompt.image, prompt.audio) if path}
    if isinstance(model, MultimodalModel):
        kind = "chat" if is_chat else "text"
        if "vision" in model.senses and not any(prompt.image for prompt in prompts):
            yield Prompt.model_validate({kind: DESCRIBE}), {"a yellow sun over green grass": samples.landscape()}
        if "audio" in model.senses and not any(prompt.audio for prompt in prompts):
            yield Prompt.model_validate({kind: LISTEN}), {"a rising tone": samples.sound(2, model.sample_rate)}


def _reply(build: Build, model: Model, name: str, prompt: Prompt, media: dict[str, Medium]) -> Answer:
    if media and not isinstance(model, MultimodalModel):
        raise UserError(f"A prompt has {next(iter(media))}, and {name} takes only text.", "Take it out of `prompts`.")
    text = _text(build, model, prompt, model.marker * len(media) if isinstance(model, MultimodalModel) else "")
    tokens = model.prompt_tokens(text)
    shown = "".join(f"[{medium}] " for medium in media) + (prompt.text or prompt.chat or "")
    room = (model.context_length or 1 << 20) - len(tokens)
    if room < 1:
        raise UserError(f"A prompt has {len(tokens)} tokens; {name} takes {model.context_length}.", "Shorten it.")
    limit = min(prompt.max_tokens, room)
    settings = (limit, prompt.temperature, SEED, console.Progress(f"Trying {name}", limit))
    try:
        if media and isinstance(model, MultimodalModel):
            reply = model.generate_about(template.without_bos(model, text), list(media.values()), *settings)
        else:
            reply = model.generate(tokens, *settings)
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


def run(gguf: Path, projector: list[Path], prompts: list[object], build: Build, output: Path) -> None:
    """Generate from each prompt or, with an embedding model or a reranker, compare some sentences."""
    result: SmokeTest = {"file": gguf.name, "sha256": manifest.read(gguf)["sha256"]}
    model: Model
    if projector:
        model = MultimodalModel(build, gguf, projector[0], for_generation=True)
    else:
        model = Model(build, gguf, for_generation=True, as_users_would=True)
    with model:
        if retrieval.reranks(build, model, gguf):
            result["scores"] = _relevance(build, gguf)
        elif model.embeds:
            result["embeddings"] = _similarities(model, gguf.name)
        else:
            trials = _trials(model, [Prompt.model_validate(prompt) for prompt in prompts])
            result["seed"] = SEED
            result["replies"] = [_reply(build, model, gguf.name, *trial) for trial in trials]
    files.write_json(output, result)
