"""A tiny model of each common family, by the name that people call it."""

from functools import partial

from tokenizers import AddedToken

import families
from families import pieces

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 2e4, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
PHI_3_TOKENS = [
    "<|endoftext|>",
    *(AddedToken(f"<|{n}|>", special=True, rstrip=True) for n in ("a", "b", "c", "d", "end")),
]
SPACES = [AddedToken("▁▁", normalized=False)]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def rope(theta, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **others}}


gemma = partial(pieces, style="never")
FAMILIES = {
    "llama 2": ("LlamaForCausalLM", {"tokenizer": pieces}),
    "llama 3": ("LlamaForCausalLM", {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True, "head_dim": 32}),
    "mistral": ("MistralForCausalLM", {"tokenizer": partial(pieces, style="first"), "spare_rows": 5, **rope(1e6)}),
    "mixtral": ("MixtralForCausalLM", {"tokenizer": pieces, "num_local_experts": 4}),
    "qwen 2": ("Qwen2ForCausalLM", {"rope_parameters": YARN, "spare_rows": 40}),
    "qwen 3": ("Qwen3ForCausalLM", {"head_dim": 32, "tie_word_embeddings": True, **rope(1e6)}),
    "qwen 3 moe": ("Qwen3MoeForCausalLM", {"norm_topk_prob": True, **EXPERTS}),
    "gemma": ("GemmaForCausalLM", {"tokenizer": gemma, "head_dim": 32, **rope(5e4)}),
    "gemma 2": ("Gemma2ForCausalLM", {"tokenizer": gemma, "head_dim": 32, "query_pre_attn_scalar": 32}),
    "gemma 3": (
        "Gemma3ForCausalLM",
        {
            "tokenizer": partial(gemma, files=["tokenizer.json"], added=SPACES),
            "spare_rows": 64,
            "num_hidden_layers": 6,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 8,
        },
    ),
    "phi 2": ("PhiForCausalLM", {"num_key_value_heads": 4, **rope(3e4, partial_rotary_factor=0.5)}),
    "phi 3": (
        "Phi3ForCausalLM",
        {
            "tokenizer": partial(pieces, added=PHI_3_TOKENS),
            "spare_rows": 9,
            "rope_parameters": LONG_ROPE,
            "max_position_embeddings": 2048,
            "original_max_position_embeddings": 512,
        },
    ),
    "phi 4": ("Phi3ForCausalLM", {"original_max_position_embeddings": 256, **rope(25e4)}),
    "gpt-neox": ("GPTNeoXForCausalLM", {"tie_word_embeddings": True, **rope(4e4, partial_rotary_factor=0.5)}),
    "gpt-2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 96, "n_positions": 256}),
}


def saved(folder, family):
    name, settings = FAMILIES[family]
    return families.save(folder / "source", name, **settings)
