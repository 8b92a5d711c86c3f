"""The names that publishers use besides llama.cpp's own: variants of its types, and sets of types."""

# Each is a stock type whose embeddings and output layer are q8_0.
LARGE_HEADS = {"q2_k_l": "q2_k", "q3_k_xl": "q3_k_l", "q4_k_l": "q4_k_m", "q5_k_l": "q5_k_m", "q6_k_l": "q6_k"}

SETS = {
    "usual": ["q4_k_m", "q5_k_m", "q8_0"],
    "static": [
        "q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k", "q8_0",
    ],
    "full": [
        "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s", "q2_k", "iq3_xxs", "iq3_xs", "q3_k_s",
        "iq3_s", "iq3_m", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_k_s", "q4_k_m", "q4_1", "q5_k_s",
        "q5_k_m", "q6_k",
    ],
    "large_heads": list(LARGE_HEADS),
}  # fmt: skip
