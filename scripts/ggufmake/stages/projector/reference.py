"""The embeddings that transformers makes of a picture or a sound."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
lazy from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ggufmake.stages.convert.checks.outcome import NoReference
from ggufmake.stages.convert.checks.reference import Reference

METHODS = {"vision": "get_image_features", "audio": "get_audio_features"}
# A preprocessor's name for something, and the model's.
RENAMED = {"attention_mask": "input_features_mask"}


def _preprocessor(view: Path, sense: str) -> Any:
    loader = AutoImageProcessor if sense == "vision" else transformers.AutoFeatureExtractor
    try:
        return loader.from_pretrained(view, trust_remote_code=False)
    except (ImportError, ValueError, OSError, AttributeError) as error:
        cause = next(filter(None, str(error).splitlines()), "")[:200]
        raise NoReference(f"transformers cannot prepare its {sense} input here ({cause})") from None


def _rows(features: Any) -> torch.Tensor:
    parts = features if isinstance(features, list | tuple) else [features]
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


class TowerReference:
    def __init__(self, reference: Reference, view: Path, sense: str) -> None:
        self._reference, self._preprocessor, model = reference, _preprocessor(view, sense), reference.model
        owner = next((each for each in (model.base_model, model) if hasattr(each, METHODS[sense])), None)
        self._embed: Callable[..., Any]
        if owner is not None:
            self._embed = getattr(owner, METHODS[sense])
        elif sense == "audio" and hasattr(parts := model.base_model, "audio_tower"):
            self._embed = lambda input_features: parts.multi_modal_projector(parts.audio_tower(input_features)[0])
        else:
            raise NoReference(f"transformers cannot run its {sense} part alone")
        self._sense = sense

    def _inputs(self, medium: NDArray[Any]) -> dict[str, Any]:
        options = {"sampling_rate": self._preprocessor.sampling_rate} if medium.ndim == 1 else {}
        prepared = self._preprocessor([medium], return_tensors="pt", **options)
        accepted = inspect.signature(self._embed).parameters
        if "input_features_mask" in accepted and "input_features_mask" not in prepared:
            prepared = self._preprocessor([medium], return_tensors="pt", return_attention_mask=True, **options)
        named = {RENAMED.get(name, name): value for name, value in prepared.items()}
        return {name: value for name, value in named.items() if name in accepted}

    def has_separate_tiles(self, medium: NDArray[Any], count: int) -> bool:
        """Whether it too cuts the medium into so many tiles, of which any can be embedded alone."""
        inputs = self._inputs(medium)
        return "pixel_values" in inputs and all(value.shape[:2] == (1, count) for value in inputs.values())

    def embed(self, medium: NDArray[Any], tiles: Sequence[int] | None, rounded: bool = False) -> NDArray[np.float32]:
        """A row for each token. What some families add to further layers comes after it, as in llama.cpp."""
        inputs = {name: value[:, tiles] if tiles else value for name, value in self._inputs(medium).items()}
        try:
            with self._reference.computing(rounded):
                output = self._embed(**inputs)
        except (RuntimeError, TypeError, ValueError) as error:
            raise NoReference(f"transformers fails on its {self._sense} part ({str(error)[:200]})") from None
        features = [getattr(output, "pooler_output", output), *(getattr(output, "deepstack_features", None) or ())]
        return torch.cat(list(map(_rows, features)), dim=1).float().numpy()
