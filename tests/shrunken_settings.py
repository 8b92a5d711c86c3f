"""By model type, what shrinking a default config leaves unfit, or unlike any released model."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOWED = {"layer_types": [SLIDING, SLIDING, SLIDING, FULL]}
UNNORMALISED = {"norm_topk_prob": False}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
CONVOLVED = {"layer_types": ["conv", FULL] * 2, "full_attn_idxs": [1, 3]}
UNWINDOWED = {"layer_types": [FULL] * 4, "sliding_window": None}
DEEPSTACK = {"deepstack_visual_indexes": [1, 2]}
BOTH_TOWERS = {"vision_config": {}, "audio_config": {}}
TILED = {"vision_config": {"image_size": 128, "patch_size": 16}}
MERGING_EARLY = {"insert_layer_id": 1, "vision_config": {"insert_layer_id": 1, "image_size": 1120}}


def rope(**others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **others}}


GLM_ROPE = rope(partial_rotary_factor=0.5, mrope_section=[8, 12, 12])

# These go into the default config, before it is shrunk.
BEFORE = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "gemma4": BOTH_TOWERS,
    "gemma4_unified": BOTH_TOWERS,
    "embedding_gemma2": {"vision_config": {}},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": CONVOLVED["layer_types"]},
}
SETTINGS = {
    "afmoe": {"mup_enabled": True},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere2_vision": {"vision_config": {"image_size": 128}, "alignment_intermediate_size": 128},
    "deepseek_v2": EXPERTS | UNNORMALISED,
    "dots1": EXPERTS,
    "ernie4_5_moe": {"moe_layer_end_index": 3},
    "exaone4": UNWINDOWED,
    "exaone4_5_vision": {"fullatt_block_indexes": [1, 3]},
    "falcon_mamba": {"intermediate_size": 256},
    "gemma3": {"vision_config": {"image_size": 512, "vision_use_head": False}},
    "gemma3n_text": {"intermediate_size": 4096, "num_kv_shared_layers": 0, "head_dim": 32},
    "glm4v_moe_text": GLM_ROPE | {"head_dim": 128},
    "glm4v_text": GLM_ROPE,
    "glm_ocr_text": rope(mrope_section=[8, 12, 12]),
    "granitemoehybrid": {"layer_types": [LINEAR, FULL] * 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": {"head_dim": 128} | rope(rope_type="dynamic", alpha=1000.0, factor=1.0, mrope_section=[16] * 4),
    "idefics3": TILED,
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "janus": {
        "vision_config": {"projection_dim": 512, "depth": 2},
        "vq_config": {"base_channels": 32, "num_embeddings": 64, "projection_dim": 512, "image_token_embed_dim": 512},
    },
    "laguna": WINDOWED | {"num_attention_heads_per_layer": [4] * 4},
    "lfm2": CONVOLVED,
    "llama4_vision_model": {
        "intermediate_size": 768,
        "projector_input_dim": 128,
        "projector_output_dim": 128,
        "vision_output_dim": 128,
    },
    "mamba": {"intermediate_size": 256},
    "mellum": WINDOWED,
    "minicpm_ocr": MERGING_EARLY,
    "minicpmv4_6": MERGING_EARLY,
    "minicpmv4_7": MERGING_EARLY,
    "muse_glimmer": {"out_hidden_size": 1536},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": [LINEAR, "moe", FULL, "moe"]},
    "olmoe": UNNORMALISED,
    "pixtral": {"image_size": 448},
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1, 3]},
    "qwen2_5_vl_text": {"rms_norm_eps": 1e-6},
    "qwen2_vl_text": {"rms_norm_eps": 1e-6},
    "qwen2_moe": UNNORMALISED,
    "qwen2_vl_vision": {"embed_dim": 128, "hidden_size": 512},
    "qwen3_vl_moe_vision": DEEPSTACK,
    "qwen3_vl_vision": DEEPSTACK,
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    "smolvlm": TILED,
    "xlm-roberta": {"bos_token_id": 0, "pad_token_id": 1},
    "voxtral_encoder": {"intermediate_size": 512},
    "step3p5": WINDOWED | {"sliding_window": 512, "num_sliding_attention_heads": 4},
}
TILE_TOKENS = ["<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>"]
SPECIAL_TOKENS = {
    "idefics3": TILE_TOKENS,
    "smolvlm": TILE_TOKENS,
    "mistral3": ["[IMG_BREAK]"],
    "minicpmv4_7": ["<image>", "</image>", "<slice>", "</slice>"],
}
SMALL_TILES = {"max_image_size": {"longest_edge": 128}, "size": {"longest_edge": 256}}
QWEN_PICTURES = [("Qwen2VLImageProcessor", {})]
GLM_PICTURES = [("Glm4vImageProcessor", {})]
PREPROCESSORS = {
    "glm4v_moe": GLM_PICTURES,
    "glm_ocr": GLM_PICTURES,
    "idefics3": [("Idefics3ImageProcessor", SMALL_TILES)],
    "mistral3": [("PixtralImageProcessor", {"patch_size": {"height": 14, "width": 14}, "size": {"longest_edge": 448}})],
    "qwen3_vl_moe": QWEN_PICTURES,
    "smolvlm": [("SmolVLMImageProcessor", SMALL_TILES)],
}
