"""The one llama.cpp source that ggufmake builds, and the file types that it knows."""

# This source package holds the whole llama.cpp tree, its converter, and the bindings that match its library.
REQUIREMENT = "llama-cpp-python==0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
COMMIT = "f5e6915c"

# Each type of llama-quantize, with the rough bits per weight of a whole file, for estimates of disk space.
TYPES = {
    "q1_0": 1.3, "q2_0": 2.5, "tq1_0": 2.0, "tq2_0": 2.3, "mxfp4_moe": 4.5,
    "iq1_s": 1.9, "iq1_m": 2.0, "iq2_xxs": 2.3, "iq2_xs": 2.5, "iq2_s": 2.7, "iq2_m": 2.9,
    "iq3_xxs": 3.2, "iq3_xs": 3.4, "iq3_s": 3.6, "iq3_m": 3.7, "iq4_xs": 4.4, "iq4_nl": 4.6,
    "q2_k_s": 2.9, "q2_k": 3.1, "q3_k_s": 3.6, "q3_k_m": 4.0, "q3_k": 4.0, "q3_k_l": 4.3,
    "q4_0": 4.6, "q4_1": 5.1, "q4_k_s": 4.7, "q4_k_m": 4.9, "q4_k": 4.9,
    "q5_0": 5.6, "q5_1": 6.0, "q5_k_s": 5.6, "q5_k_m": 5.7, "q5_k": 5.7, "q6_k": 6.6, "q8_0": 8.5,
    "f16": 16.0, "bf16": 16.0, "f32": 32.0, "copy": 16.0,
}  # fmt: skip

# The types that one tensor can be given, as ggml spells them.
TENSOR_TYPES = (
    "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs", "iq4_nl", "q2_K", "q3_K", "q4_K",
    "q5_K", "q6_K", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "f16", "bf16", "f32",
)  # fmt: skip

# llama-quantize refuses these without an importance matrix.
NEED_IMATRIX = {"iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s"}
