"""Bridges the gaps between a source and what the converter's families read or write."""

import re
from typing import Any

# GGUF's pooling type for a model that scores a pair of texts.
RANK_POOLING = 4
# transformers 5 took one level out of the names in a SigLIP or CLIP tower.
FLATTENED_TOWER = re.compile(r"(vision_tower\.)(?!vision_model)")


def is_reranker(config: dict[str, Any]) -> bool:
    """A classifier with one label, which is its score."""
    labels = len(config.get("id2label") or ()) or config.get("num_labels")
    return labels == 1 and any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def tensor_name(hparams: dict[str, Any], name: str) -> str:
    """As the converter knows it."""
    if is_reranker(hparams):  # it drops BERT's pooler, which is the first half of the head
        return name.replace("bert.pooler.dense.", "classifier.dense.")
    tower = str((hparams.get("vision_config") or {}).get("model_type"))
    if tower == "pixtral" and name.endswith("embed_tokens.weight"):  # the projector takes a row of it
        return name.replace("language_model.", "")
    return FLATTENED_TOWER.sub(r"\1vision_model.", name) if tower.startswith(("siglip", "clip")) else name


def complete_parameters(model: Any) -> None:
    """Adds what some families leave out or take for granted."""
    writer, fields = model.gguf_writer, model.gguf_writer.kv_data[0]
    if (rope_base := model.rope_parameters.get("rope_theta")) and f"{writer.arch}.rope.freq_base" not in fields:
        writer.add_rope_freq_base(rope_base)  # llama.cpp would assume 10000
    if writer.arch == "falcon" and (width := model.hparams.get("ffn_hidden_size")):
        writer.add_feed_forward_length(width)
    if writer.arch in ("gpt2", "phi2") and (
        width := model.hparams.get("intermediate_size") or model.hparams.get("n_inner")
    ):
        writer.add_feed_forward_length(width)
    if writer.arch == "ernie4_5-moe" and (shared := model.hparams.get("moe_num_shared_experts")):
        writer.add_expert_shared_feed_forward_length(shared * model.hparams["moe_intermediate_size"])
    if is_reranker(model.hparams):
        writer.add_uint32(f"{writer.arch}.pooling_type", RANK_POOLING)
    if (model.dir_model / "modules.json").exists() and f"{writer.arch}.pooling_type" not in fields:
        model._try_set_pooling_type()
    if writer.arch in ("t5encoder", "gemma-embedding") and f"{writer.arch}.pooling_type" not in fields:
        writer.add_causal_attention(False)  # nothing else would show that it gives vectors
