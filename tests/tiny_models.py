"""Small models with random weights, written as transformers would save them."""

import json
import random
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from ggufmake.stages.convert.checks.probes import LOGITS_TEXT, PROBES

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


def corpus():
    chooser = random.Random(0)
    numbers = [f"{chooser.randrange(10**5)}  {chooser.randrange(100)}   \n\n" for _ in range(200)]
    return [*PROBES, LOGITS_TEXT] * 3 + numbers


def byte_level_bpe(special, steps=(), size=1000, use_regex=True):
    """Trains one. `steps` are the pre-tokenizers that come before ByteLevel."""
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=1))


def edit_json(path, **changes):
    write_json(path, json.loads(Path(path).read_text()) | changes)


def llama_config(rows, width=256, layers=2, feed_forward=512, heads=4, **others):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": rows,
        "hidden_size": width,
        "intermediate_size": feed_forward,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 500000.0,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        **others,
    }


def llama_shapes(config):
    width, wide, rows = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    layer = {f"self_attn.{kind}_proj": (width, width) for kind in "qkvo"}
    layer |= {"mlp.gate_proj": (wide, width), "mlp.up_proj": (wide, width), "mlp.down_proj": (width, wide)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {"model.embed_tokens": (rows, width)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.norm": (width,), "lm_head": (rows, width)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def random_weights(name, shape, generator, tokens):
    """Scaled so that attention matters, and so that the model never says a special token or a spare row."""
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    values = generator.standard_normal(shape, np.float32)
    values *= 1 if "embed" in name else shape[1] ** -0.5
    if "lm_head" in name:
        values[:3] = values[tokens:] = 0
    return values


def llama(folder, seed=0, **sizes):
    """f16 safetensors, a SmolLM-like tokenizer and a ChatML template. Its widths suit the k-quants."""
    folder.mkdir(parents=True)
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = byte_level_bpe(special, [pre_tokenizers.Digits(individual_digits=True)])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": special[1], "eos_token": special[2], "tokenizer_class": "PreTrainedTokenizerFast"}
    write_json(folder / "tokenizer_config.json", names | {"chat_template": CHATML})
    tokens, generator = tokenizer.get_vocab_size(), np.random.default_rng(seed)
    config = llama_config(tokens, bos_token_id=1, eos_token_id=2, torch_dtype="float16", **sizes)
    write_json(folder / "config.json", config)
    weights = {name: random_weights(name, shape, generator, tokens) for name, shape in llama_shapes(config).items()}
    save_file({name: values.astype(np.float16) for name, values in weights.items()}, folder / "model.safetensors")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\nA test model.\n")
    return folder


def calm2_twin(folder, tokens=1000, **sizes):
    """calm2-7b-chat's layout: two bf16 .bin shards, NFC and Digits before ByteLevel, 24 spare rows, no template."""
    import torch

    folder.mkdir(parents=True)
    tokenizer = byte_level_bpe(["<|endoftext|>", "<|padding|>"], [pre_tokenizers.Digits(individual_digits=True)])
    tokenizer.normalizer = normalizers.NFC()
    definition = json.loads(tokenizer.to_str())
    vocab = definition["model"]["vocab"]
    vocab |= {f"Ġunmerged{number}": number for number in range(len(vocab), tokens)}
    write_json(folder / "tokenizer.json", definition)
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>") | {"pad_token": "<|padding|>"}
    write_json(folder / "special_tokens_map.json", names)
    write_json(folder / "tokenizer_config.json", names | {"tokenizer_class": "GPTNeoXTokenizer"})
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    config = llama_config(len(vocab) + 24, torch_dtype="bfloat16", max_position_embeddings=32768, **ids, **sizes)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", ids)

    shapes, generator, weight_map = list(llama_shapes(config).items()), np.random.default_rng(0), {}
    cut = len(shapes) * 7 // 10
    for number, part in enumerate((shapes[:cut], shapes[cut:]), 1):
        shard = f"pytorch_model-0000{number}-of-00002.bin"
        values = ((name, random_weights(name, shape, generator, len(vocab))) for name, shape in part)
        torch.save({name: torch.from_numpy(array).bfloat16() for name, array in values}, folder / shard)
        weight_map |= {name: shard for name, _ in part}
    write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": weight_map})
    return folder


def lora(folder, width=256):
    """An adapter for the first layer of `llama`."""
    folder.mkdir(parents=True)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8})
    generator, module = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {f"{module}.lora_A.weight": (4, width), f"{module}.lora_B.weight": (width, 4)}
    tensors = {name: generator.standard_normal(shape, np.float32) / 16 for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def words(seed=0):
    """A text in many scripts, long enough to calibrate on."""
    texts = [text.replace("\0", "") for text in corpus()]
    return " ".join(random.Random(seed).sample(texts, len(texts)))
