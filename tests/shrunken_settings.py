"""By model type, what shrinking a default config leaves unfit, or unlike any released model.

Settings under "before" go into the default config, before it is shrunk.
"""

UNNORMALISED = {"norm_topk_prob": False}
SETTINGS = {
    "qwen2_moe": UNNORMALISED,
    "olmoe": UNNORMALISED,
    "gemma3": {"vision_config": {"image_size": 256, "vision_use_head": False}, "mm_tokens_per_image": 16},
}
PREPROCESSORS = {}
