"""A source that was released already quantized keeps its values exactly."""

import numpy as np
import pytest
import torch

import families
import shrunken
import stages
import tiny_models
from families import editing_weights
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Quantizer
from ggufmake.source import decoding

STEM, IN_GGUF, GROUP = "model.layers.0.mlp.up_proj", "blk.0.ffn_up.weight", 32
ROWS, COLUMNS = 96, 64
RANDOM = torch.Generator().manual_seed(0)


def drawn(below, *shape):
    return torch.randint(below, shape, generator=RANDOM)


def scales(*shape):
    return (1 + torch.rand(shape, generator=RANDOM)) / 100


def packed(codes):
    """Eight codes of four bits in each word of the last axis."""
    return sum(codes[..., place::8] << 4 * place for place in range(8)).to(torch.int32)


def compressed(layout, **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": {"weights": weights}}}


def fp8_in_blocks():
    values, by = (drawn(200, ROWS, COLUMNS) / 10 - 10).to(torch.float8_e4m3fn), scales(2, 1)
    exact = values.float() * by.repeat_interleave(64, 0)[:ROWS]
    return {"quant_method": "fp8", "weight_block_size": [64, 64]}, {"weight": values, "weight_scale_inv": by}, exact


def int8_by_rows():
    values, by = (drawn(20, ROWS, COLUMNS) - 10).to(torch.int8), scales(ROWS, 1)
    settings = compressed("int-quantized", num_bits=8, strategy="channel")
    return settings, {"weight": values, "weight_scale": by, "input_scale": torch.ones(1)}, values * by


def packed_in_groups():
    codes, by = drawn(16, ROWS, COLUMNS), scales(ROWS, COLUMNS // GROUP).bfloat16()
    stored = {"weight_packed": packed(codes), "weight_scale": by, "weight_shape": torch.tensor([ROWS, COLUMNS])}
    settings = compressed("pack-quantized", num_bits=4, strategy="group", group_size=GROUP)
    return settings, stored, (codes - 8) * by.float().repeat_interleave(GROUP, 1)


def gptq_in_any_order():
    codes, zeros, by, groups = drawn(16, ROWS, COLUMNS), drawn(15, 2, ROWS), scales(2, ROWS).half(), drawn(2, COLUMNS)
    stored = {"qweight": packed(codes).T.contiguous(), "qzeros": packed(zeros), "scales": by, "g_idx": groups.int()}
    return {"quant_method": "gptq", "bits": 4}, stored, (codes - zeros[groups].T - 1) * by[groups].T.float()


def released(folder, settings, stored):
    source = families.save(folder / "source", stored=torch.bfloat16)
    tiny_models.edit_json(source / "config.json", quantization_config=settings)
    with editing_weights(source) as weights:
        del weights[f"{STEM}.weight"]
        weights |= {f"{STEM}.{part}": tensor for part, tensor in stored.items()}
    return source


def values_in(file, name, build, ggml):
    gguf = GgufFile(file, build)
    return ggml.dequantize(gguf.tensors[name].type, gguf.data(name))


@pytest.mark.parametrize("kind", [fp8_in_blocks, int8_by_rows, packed_in_groups, gptq_in_any_order])
def test_the_file_has_the_exact_values(kind, tmp_path, build, ggml):
    settings, stored, exact = kind()
    built = stages.build(released(tmp_path, settings, stored))
    assert np.array_equal(values_in(built.gguf, IN_GGUF, build, ggml), exact.numpy())
    assert built.checks["tensors"]["quantized_before"] == settings["quant_method"]


def test_gpt_oss_comes_back_to_its_own_mxfp4_values(tmp_path, build, ggml):
    shrunken.save(source := tmp_path / "source", "GptOssForCausalLM", hidden_size=128)
    tiny_models.edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    with editing_weights(source) as weights:
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = drawn(256, experts, outputs, inputs // 32, 16).byte()
            weights[f"{name}_scales"] = (120 + drawn(3, experts, outputs, inputs // 32)).byte()
    built, name = stages.build(source), "blk.0.ffn_down_exps.weight"
    Quantizer(build, "mxfp4_moe").write(built.gguf, small := tmp_path / "small.gguf", lambda _: None)
    assert GgufFile(small, build).tensors[name].type == "mxfp4"
    assert np.array_equal(values_in(small, name, build, ggml), values_in(built.gguf, name, build, ggml))


def test_a_decoding_that_another_decoder_contradicts_is_refused(tmp_path):
    def with_the_highest_field_first():
        stock = decoding._unpacked
        decoding._unpacked = lambda words, bits: stock(words, bits).flip(-1)

    source = released(tmp_path, *gptq_in_any_order()[:2])
    assert "Two decoders disagree" in stages.refusal(source, sabotage=with_the_highest_field_first)


def test_a_tensor_that_no_decoder_applies_is_refused(tmp_path):
    settings, stored, _ = packed_in_groups()
    assert "weight_g_idx" in stages.refusal(released(tmp_path, settings, stored | {"weight_g_idx": drawn(2, COLUMNS)}))


def test_bitsandbytes_gets_its_own_remedy(tmp_path):
    assert "dequantize()" in stages.refusal(released(tmp_path, {"quant_method": "bitsandbytes"}, {}))
