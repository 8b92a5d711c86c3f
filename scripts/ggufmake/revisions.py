"""The two numbers that we raise by hand when a step changes. tests/test_golden.py notices a change of bytes."""

# By rule. Raise one only when the rule's older outputs are wrong: every work folder then makes them again.
REVISIONS = {
    "fetch_llama_cpp": 1,
    "build_llama_cpp": 1,
    "test_llama_cpp": 1,
    "resolve_revision": 1,
    "resolve_adapter": 1,
    "download": 1,
    "download_adapter": 1,
    "download_text": 1,
    "pad_vocab": 1,
    "convert": 1,
    "import_gguf": 1,
    "convert_adapter": 1,
    "projector": 1,
    "quantize_projector": 1,
    "corpus": 1,
    "imatrix": 1,
    "inspect_imatrix": 1,
    "quantize": 1,
    "recipe_options": 1,
    "sensitivity": 1,
    "tune": 1,
    "stats": 1,
    "smoke": 1,
    "summarize_model": 1,
    "summarize_file": 1,
    "passages": 1,
    "reference": 1,
    "score": 1,
    "evaluate": 1,
    "speed": 1,
    "memory": 1,
    "report": 1,
    "publish": 1,
}

# By the rule that writes a GGUF. Raise one whenever the same inputs give other bytes, right or wrong. Nothing goes
# stale, but manifests record it, so that `ggufmake rebuild` knows beforehand that it cannot give the old bytes.
EDITIONS = {
    "convert": 2,
    "import_gguf": 1,
    "convert_adapter": 2,
    "projector": 1,
    "quantize_projector": 1,
    "quantize": 1,
    "tune": 1,
}
# A rule and two of its editions that differ only for a few sources. `rebuild` warns of these, and tries.
MOSTLY_ALIKE = {("convert", 1, 2), ("convert_adapter", 1, 2)}
