"""Other kinds of model, made from the converted `tiny` in a moment, where a conversion would take seconds."""

import gguf
import numpy as np

from ggufmake import files, paths


def rewrite(source, target, metadata, retensor=lambda name, values: {name: values}):
    """A copy with these keys set and each tensor replaced, and its manifest."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, "llama")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *metadata):
            is_array = field.types[0] == gguf.GGUFValueType.ARRAY
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if is_array else None)
    for key, value in metadata.items():
        {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string}[type(value)](key, value)
    for tensor in reader.tensors:
        for name, values in retensor(tensor.name, np.array(tensor.data)).items():
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    identity = {"file": target.name, "size": target.stat().st_size, "sha256": files.sha256(target)}
    files.write_json(paths.manifest_of(target), files.read_json(paths.manifest_of(source)) | identity)
    return target


def embedder(source, target):
    """Pools by the mean, looks both ways and ends each text with EOS, as BERT does."""
    keys = {"llama.pooling_type": 1, "llama.attention.causal": False, "tokenizer.ggml.add_eos_token": True}
    return rewrite(source, target, keys)


def mixture_with_an_idle_expert(source, target):
    """Of three experts one is used for each token. The router scores them s, -s and 0, so expert 2 never wins."""

    def experts(name, values):
        layer, _, kind = name.removesuffix(".weight").rpartition(".")
        if kind == "ffn_norm":
            row = np.random.default_rng(0).standard_normal(len(values), np.float32)
            return {name: values, f"{layer}.ffn_gate_inp.weight": np.stack([row, -row, 0 * row])}
        return {f"{layer}.{kind}_exps.weight": np.stack([values] * 3)} if kind.startswith("ffn_") else {name: values}

    return rewrite(source, target, {"llama.expert_count": 3, "llama.expert_used_count": 1}, experts)
