"""The source model as transformers builds it, which settles what tensors must exist. They stay mapped from disk."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
lazy from transformers.core_model_loading import revert_weight_conversion

from ggufmake.errors import UserError
from ggufmake.llama.tree import Tree
from ggufmake.source import experts, sentence_modules, support
from ggufmake.source.senses import TOWER_TENSOR
from ggufmake.source.weights import EMBEDDING, HEAD, main_type, read

# The weights settle these when config.json disagrees: no other value could run them.
SETTLED_BY_SHAPES = ("intermediate_size", "num_key_value_heads", "moe_intermediate_size")
UNUSED_BY_LLAMA_CPP = re.compile(rf"pooler\.|^cls\.|{TOWER_TENSOR.pattern}")
LAYER = re.compile(r"\b(?:layers?|h)\.(\d+)\.")
FUSED_EXPERTS = re.compile(r"experts\.(gate_up|down)_proj$")
DISAGREE = "Use the config.json that belongs to these weights, or fetch the model again."


class _UnavailableError(Exception):
    pass


class TorchModel:
    """Loading it corrects the view's config.json where the weights prove it wrong, and completes tied weights.

    Where transformers cannot build it, `model` is None and `unavailable` says why.
    """

    def __init__(self, tree: Tree, view: Path, weights: dict[str, torch.Tensor], rows: int) -> None:
        transformers.logging.disable_progress_bar()
        self._path, self._weights = view / "config.json", weights
        self._config = json.loads(self._path.read_text())
        self._text = self._config.get("text_config") or self._config
        self.model: PreTrainedModel = None
        self.corrections: list[str] = []
        self.ignored: list[str] = []
        self.dense_layers = [read(path)["linear.weight"] for path in sentence_modules.dense_files(view)]
        self.missing: list[str] = []
        self.stored_names: dict[str, str] = {}
        self.unavailable = ""
        named, declared = self._config.get("architectures") or [], support.declared_architectures(tree, self._config)
        if named and named[0] not in declared:
            self.corrections.append(
                f"config.json has the architecture {named[0]}, and its model_type is {declared[0]}'s"
            )
        if inner := support.text_architecture(tree, self._config):
            self._text["architectures"] = [inner]
        self._config["architectures"] = named if named and named[0] in declared else declared
        for role in ("bos", "eos", "pad"):  # -1 and ids past the end crash transformers or the converter
            if isinstance(number := self._text.get(f"{role}_token_id"), int) and not 0 <= number < rows:
                self._text[f"{role}_token_id"] = None
        if self._config.get("is_encoder_decoder"):
            self._config.setdefault("decoder_start_token_id", self._config.get("pad_token_id"))
        self._correct("vocab_size", rows)
        try:
            self._load(embeds=(view / "modules.json").exists())
        except _UnavailableError as reason:
            self.unavailable = str(reason)

    def _correct(self, key: str, value: int) -> None:
        if self._text.get(key, value) != value:
            self.corrections.append(f"config.json has {key} {self._text[key]}, and the weights have {value}")
        self._text[key] = value
        self._path.write_text(json.dumps(self._config))

    def _instantiate(self) -> tuple[Any, dict[str, Any]]:
        if not (builder := support.built_in_class(self._config)):
            raise _UnavailableError(support.no_class(self._config))
        try:
            config = transformers.AutoConfig.from_pretrained(self._path.parent, trust_remote_code=False)
            if (getattr(config, "pad_token_id", None) or 0) >= self._text["vocab_size"]:  # the class's default
                config.pad_token_id = None
            weights, stacks = dict(self._weights), dict[str, experts.Stack]()
            if experts.are_large(weights):
                with torch.device("meta"):
                    weights, stacks = experts.set_aside(builder(config), weights)
            model, report = builder.from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=main_type(self._weights),
                attn_implementation="eager",
                experts_implementation="eager",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            experts.put_back(model, stacks)
            return model, report
        except ImportError as error:
            cause = next(filter(None, str(error).splitlines()), "")
            raise UserError(f"transformers needs a further package for this model: {cause}", "Install it.") from None
        except Exception as error:
            raise UserError(f"transformers cannot load this model: {type(error).__name__}: {error}", DISAGREE) from None

    def _load(self, embeds: bool) -> None:
        model, report = self._instantiate()
        for key in SETTLED_BY_SHAPES:
            if report["mismatched_keys"] and (value := self._value_that_fits(model, key, report["mismatched_keys"])):
                self._correct(key, value)
                model, report = self._instantiate()
        for name, found, expected in sorted(report["mismatched_keys"]):
            raise UserError(
                f"The tensor {name} is {list(found)}, where config.json implies {list(expected)}.", DISAGREE
            )

        layers = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
        self.missing = sorted(report["missing_keys"])
        missing = [name for name in self.missing if not UNUSED_BY_LLAMA_CPP.search(name)]
        for name in missing:
            if HEAD.search(name) and not embeds:
                raise UserError(f"The weights lack {name}, and config.json's tie_word_embeddings is false.", DISAGREE)
            if not HEAD.search(name):
                raise UserError(
                    f"The weights lack {name} ({len(missing)} missing; config.json has num_hidden_layers {layers}).",
                    DISAGREE,
                )
        self.ignored = sorted(report["unexpected_keys"])
        for name in self.ignored:
            layer = None if TOWER_TENSOR.search(name) else LAYER.search(name)
            if layer and int(layer[1]) >= layers + (self._text.get("num_nextn_predict_layers") or 0):
                raise UserError(f"The weights have {name}, but config.json has num_hidden_layers {layers}.", DISAGREE)
        self._use_stored_values(model)
        self._unfuse_experts(model)
        self._complete_tied_weights(model)
        self.model = model.eval()

    def _value_that_fits(self, model: Any, key: str, mismatches: Any) -> int | None:
        concerned = "[kv]_proj" if key == "num_key_value_heads" else "experts" if "moe" in key else "mlp|intermediate"
        current = getattr(model.config.get_text_config(), key, None)
        values = {
            current * have / want
            for name, found, expected in mismatches
            if isinstance(current, int) and re.search(concerned, name)
            for have, want in zip(found, expected, strict=False)
            if have != want
        }
        return int(value) if len(values) == 1 and (value := values.pop()).is_integer() else None

    def _use_stored_values(self, model: Any) -> None:
        """Gives each tensor the name that the model has for it, and undoes any rounding to the main type."""
        parameters = dict(model.named_parameters())
        for name in list(self._weights):
            if name not in parameters and (full := f"{model.base_model_prefix}.{name}") in parameters:
                self._weights[full], self.stored_names[full] = self._weights.pop(name), name
        for name, stored in self._weights.items():
            if name in parameters and parameters[name].dtype != stored.dtype and parameters[name].shape == stored.shape:
                parameters[name].data = stored

    def _unfuse_experts(self, model: Any) -> None:
        """transformers 5 holds a layer's experts in one tensor, and the converter knows them only one by one."""
        held = model.state_dict()
        fused = any(name.endswith("experts.gate_up_proj") for name in self._weights)
        if fused and all(name in held and held[name].shape == tensor.shape for name, tensor in self._weights.items()):
            model._weight_conversions = None  # so that it reverts the family's own, not just those of this load
            as_saved = revert_weight_conversion(model, dict(self._weights))
            self._weights.clear()
            self._weights.update(as_saved)
        if fused and model.config.model_type == "qwen3_vl_moe":  # as released, they go by input and then output
            for name in filter(FUSED_EXPERTS.search, self._weights):
                if name in held and held[name].shape == self._weights[name].shape != held[name].mT.shape:
                    self._weights[name] = self._weights[name].transpose(1, 2)

    def _complete_tied_weights(self, model: Any) -> None:
        """A checkpoint may keep either one of a tied pair. llama.cpp needs the embedding, and for GPT-NeoX both."""
        if not getattr(model.config, "tie_word_embeddings", False) or model.get_output_embeddings() is None:
            return
        shared = model.get_input_embeddings()
        if not any(EMBEDDING.search(name) for name in self._weights):
            name = next(name for name, module in model.named_modules() if module is shared)
            self._weights[f"{name}.weight"] = self._weights.pop(next(filter(HEAD.search, self._weights)))
        elif model.config.model_type == "gpt_neox" and not any(map(HEAD.search, self._weights)):
            self._weights["embed_out.weight"] = shared.weight.detach()

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config() if self.model else None

    @property
    def rotary(self) -> Any:
        """The module that holds the text model's rope, if there is just one."""
        modules = self.model.get_decoder().modules() if self.model else ()
        found = [module for module in modules if any("inv_freq" in name for name in module._buffers)]
        return found[0] if len(found) == 1 else None

    def is_expendable(self, name: str) -> bool:
        """Whether a tensor that llama.cpp has no place for can be left out: it is a buffer, or another task's head."""
        if name == "decoder.bias":  # of a masked language model's head
            return self.model is not None and not self.model.can_generate()
        if name not in self.ignored or re.search("scale|zero", name):
            return False
        in_trunk = name.startswith(f"{self.model.base_model_prefix}.") or LAYER.search(name)
        return not (in_trunk and name.endswith((".weight", ".bias")))
