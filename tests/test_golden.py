"""Pins the bytes of each output that does not vary with the CPU, so that to change them is a conscious act.

If this fails, and the change is meant: for a GGUF, raise its rule's edition in revisions.py. If the older outputs
were wrong, raise the rule's revision too. Then put the new digest here. What comes from running the model is
compared with the last release's on the same machine, in test_upgrade.py.
"""

import numpy as np
import torch

import shrunken
import tiny_models
from families import editing_weights
from ggufmake import files
from ggufmake.revisions import EDITIONS

GOLDEN_EDITIONS = {"convert": 2, "import_gguf": 1, "convert_adapter": 2, "quantize": 1, "tune": 1}
GOLDEN_EDITIONS |= {"projector": 1, "quantize_projector": 1}
GOLDEN = {
    "vocab/tiny/vocab.json": "3b9e62d1fa87bd86",
    "vocab/tiny/tokenizer.json": "ff9d7b3ad6ba16e5",
    "gguf/tiny.gguf": "d1a7b915b4e175e4",
    "gguf/tiny-q4_k_m.gguf": "99fd03f4b64a7dfd",
    "gguf/tiny-lora.gguf": "7ed233a194a3ce2c",
    "gguf/merged.gguf": "f92ff03552e193a3",
    "gguf/twin.gguf": "07c2e97a2df61294",
    "gguf/mmproj-eye.gguf": "0426276e534c10a7",
    "gguf/mmproj-eye-q8_0.gguf": "d6f0da7be0a24e14",
    "imatrix/tiny.corpus.txt": "95718d17be6f0890",
    "recipes/tiny-best.options.json": "e2c0735e3c599650",
    "evaluation/tiny/words-09174b50/passages.json": "0ce1270f0055dd2b",
}


def test_the_same_inputs_give_the_bytes_that_they_always_have(built, tiny, tmp_path):
    adapter = str(tiny_models.lora(tmp_path / "adapter"))
    (built / "words.txt").write_text(tiny_models.words())
    built.configure(evaluation={"texts": {"words": "words.txt"}})
    built.configure_model(calibration_text="words.txt", calibration_tokens=1024, recipes={"best": "1.2MB"})
    built.configure_model(adapter={"source": adapter, "merge": False})
    built.configure_model("merged", source=str(tiny), adapter=adapter)
    built.configure_model("twin", source=str(tiny_models.calm2_twin(tmp_path / "twin")))
    shrunken.save(tmp_path / "eye", "Idefics3ForConditionalGeneration")
    with editing_weights(tmp_path / "eye") as weights:  # torch's random numbers vary with the CPU
        random = np.random.default_rng(0)
        weights |= {
            name: torch.from_numpy(random.random(each.shape, np.float32) - 0.5) / 4
            for name, each in sorted(weights.items())
        }
    built.configure_model("eye", source=str(tmp_path / "eye"))
    built.make(*(f"models/{name}" for name in GOLDEN))
    assert {name: files.sha256(built / "models" / name)[:16] for name in GOLDEN} == GOLDEN
    assert EDITIONS == GOLDEN_EDITIONS
