"""What a sentence-transformers model does after its transformer, as its modules.json lists it."""

from collections.abc import Collection
from pathlib import Path

from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.source import selection
from ggufmake.source.snapshot import read_object

# Only EmbeddingGemma has a place for Dense layers in llama.cpp, and just for these.
WITH_DENSE, DENSE_LAYERS = "Gemma3TextModel", ["2_Dense", "3_Dense"]


def _listed(folder: Path) -> list[tuple[str, str]]:
    """Each module's kind and folder."""
    modules = files.read_json(folder / "modules.json") if (folder / "modules.json").exists() else []
    return [(module["type"].rpartition(".")[2], module.get("path", "")) for module in modules]


def dense_files(folder: Path) -> list[Path]:
    return [folder / path / "model.safetensors" for kind, path in _listed(folder) if kind == "Dense"]


def check(source: str, architecture: str, folder: Path, names: Collection[str]) -> None:
    dense = [path for kind, path in _listed(folder) if kind == "Dense"]
    allowed = ["Transformer", "Pooling", "Normalize"] + ["Dense"] * (
        architecture == WITH_DENSE and dense == DENSE_LAYERS
    )
    for kind, path in _listed(folder):
        if kind not in allowed:
            raise UserError(
                f"{source}'s modules.json has a {kind} layer, for which llama.cpp has no place in this architecture.",
                "Choose a model that has only pooling and normalisation after its transformer, or an EmbeddingGemma.",
            )
        for name in {"Pooling": ["config.json"], "Dense": ["config.json", "model.safetensors"]}.get(kind, []):
            if f"{path}/{name}" not in selection.small_files(names):
                raise UserError(f"{source} lacks {path}/{name}, which modules.json names.", "Fetch it.")
        if kind == "Pooling":
            _check_pooling(source, folder, f"{path}/config.json")
        if kind == "Dense":
            _check_dense(source, folder, f"{path}/config.json")


def _check_dense(source: str, folder: Path, name: str) -> None:
    settings = read_object(folder / name)
    if settings.get("bias", True) or not str(settings.get("activation_function")).endswith("Identity"):
        raise UserError(
            f"{source}'s {name} has a bias or an activation, which llama.cpp cannot apply.", "Choose another model."
        )


def _check_pooling(source: str, folder: Path, name: str) -> None:
    settings = read_object(folder / name)
    modes = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    modes = modes or [str(settings.get("pooling_mode"))]
    if len(modes) > 1 or modes[0] not in ("mean", "mean_tokens", "cls", "cls_token", "lasttoken"):
        raise UserError(
            f"{source}'s {name} pools by {' and '.join(map(str, modes))}, which llama.cpp cannot.",
            "Choose a model that pools by the mean, the first token or the last.",
        )
