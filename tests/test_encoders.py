import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ggufmake import encoders
from ggufmake.encoders.formats import FORMATS
from ggufmake.encoders.hard_rows import hard_importance, hard_rows
from ggufmake.llama.ggml import Ggml
from ggufmake.stages.quantize import certification

every_type = pytest.mark.parametrize("name", sorted(encoders.TYPES))
GRID_TYPES = sorted(name for name in encoders.TYPES if FORMATS[name].grid)
every_source = pytest.mark.parametrize("source", ["bf16", "f16", "f32"])


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.02, shape).astype(np.float32)


def assert_same_bytes(ggml, name, source, data, importance=None):
    if importance is None and FORMATS[name].needs_importance:
        importance = np.ones(ggml.dequantize(source, data).shape[1], np.float32)
    expected = ggml.quantize(name, ggml.dequantize(source, data), importance)
    fenced = np.full((len(data) + 2, expected.shape[1]), 0xA5, np.uint8)
    assert encoders.encode(name, source, data, importance, fenced[1:-1], ggml.grid(name))
    np.testing.assert_array_equal(fenced[1:-1], expected)
    assert (fenced[[0, -1]] == 0xA5).all()


@every_type
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
def test_hard_rows_give_ggmls_bytes(ggml, name, weighted):
    for seed in range(1, 9):
        importance, offered = hard_importance(seed, 512), hard_rows(seed, 512)
        if not weighted:
            importance = np.ones_like(importance) if FORMATS[name].needs_importance else None
        rows = certification.accepted(ggml, name, offered, importance)
        assert (abs(rows).max(axis=1) < 1e5).sum() == (abs(offered).max(axis=1) < 1e5).sum()
        assert_same_bytes(ggml, name, "f32", rows.view(np.uint8), importance)


@every_type
@pytest.mark.parametrize("factor", [0, 1e-38, 1e30, -1])
def test_a_degenerate_imatrix_gives_ggmls_bytes(ggml, name, factor):
    importance = hard_importance(1, 256) * np.float32(factor)
    rows = certification.accepted(ggml, name, hard_rows(1, 256), importance)
    assert len(rows) > 30
    assert_same_bytes(ggml, name, "f32", rows.view(np.uint8), importance)


@pytest.mark.parametrize("name", GRID_TYPES)
def test_points_whose_errors_differ_only_by_rounding_are_chosen_as_in_ggml(ggml, name):
    """Weights and importances that are nearly equal make many grid points nearly as good as each other."""
    random = np.random.default_rng(0)
    steps = random.integers(1, 8, (96, 512)) * random.choice([-1, 1], (96, 512))
    nudges = random.integers(-2, 3, steps.shape) * 2.0 ** random.integers(-24, -15, (96, 1))
    rows = (steps * (1 + nudges) * 10.0 ** random.integers(-6, 4, (96, 1))).astype(np.float32)
    for importance in None, (1 + random.integers(0, 3, 512) * 2.0**-22).astype(np.float32):
        assert_same_bytes(ggml, name, "f32", rows.view(np.uint8), importance)


def test_rows_on_which_ggml_would_abort_are_declined(ggml):
    rows, out = normal(2, 256), np.empty((2, ggml.row_bytes("iq2_xs", 256)), np.uint8)
    for given, importance in (rows, None), (rows * 1e30, np.ones(256, np.float32)):
        assert not encoders.encode("iq2_xs", "f32", given.view(np.uint8), importance, out, ggml.grid("iq2_xs"))


@every_type
@every_source
def test_any_shape_gives_ggmls_bytes_and_writes_nothing_else(ggml, name, source):
    for count, blocks in (1, 1), (1, 67), (7, 3), (64, 1), (33, 5):
        width = blocks * ggml.block_size(name)
        data = ggml.quantize(source, normal(count, width))
        data.flags.writeable = False
        for importance in None, hard_importance(count, width):
            assert_same_bytes(ggml, name, source, data, importance)


@pytest.mark.parametrize("source", ["bf16", "f16"])
def test_every_finite_16_bit_value_is_read_exactly(ggml, source):
    data = np.arange(2**16, dtype=np.uint16).reshape(-1, 32).view(np.uint8)
    data = data[np.isfinite(ggml.dequantize(source, data)).all(axis=1)]
    assert encoders.error_sums(source, data, ggml.dequantize(source, data))[:2] == (0, 0)
    assert_same_bytes(ggml, "q4_1", source, data)


def test_scales_round_to_float16_as_in_ggml(ggml):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(2**16))) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    assert_same_bytes(ggml, "q4_1", "f32", np.repeat(values[:, None], 32, axis=1).view(np.uint8))


@every_source
@pytest.mark.parametrize("name", ["q4_K", "q8_0"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_reported(ggml, name, source, value):
    out = np.empty((70, ggml.row_bytes(name, 256)), np.uint8)
    for place in (0, 0), (35, 101), (69, 255):
        rows = normal(70, 256)
        rows[place] = value
        assert not encoders.encode(name, source, ggml.quantize(source, rows), None, out)


def test_arrays_that_do_not_fit_are_refused():
    rows, out = normal(2, 256).view(np.uint8), np.empty((2, 144), np.uint8)
    with pytest.raises(ValueError, match="divides by 256"):
        encoders.encode("q4_K", "f32", rows[:, :512], None, out)
    with pytest.raises(ValueError, match="output"):
        encoders.encode("q4_K", "f32", rows, None, out[:1])
    with pytest.raises(ValueError, match="importances"):
        encoders.encode("q4_K", "f32", rows, np.ones(255, np.float32), out)
    with pytest.raises(ValueError, match="grid"):
        encoders.encode("iq3_s", "f32", rows, None, np.empty((2, 110), np.uint8), np.zeros((512, 8), np.uint8))
    with pytest.raises(ValueError, match="do not match"):
        encoders.error_sums("f32", rows, normal(2, 255))


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
def test_a_ggml_that_differs_by_one_bit_is_noticed(ggml, build, weighted):
    class Drifted(Ggml):
        def quantize(self, name, rows, importance=None):
            data = super().quantize(name, rows, importance)
            data[-1, -1] ^= (importance is not None) == weighted
            return data

    assert certification.agrees_with(ggml, "q5_K")
    assert not certification.agrees_with(Drifted(build), "q5_K")


@every_source
@pytest.mark.parametrize("shape", [(1, 1), (3, 16), (5, 1001)])
def test_error_sums_match_numpy(ggml, source, shape):
    data = ggml.quantize(source, normal(*shape))
    original = ggml.dequantize(source, data).astype(np.float64)
    decoded = original.round(2).astype(np.float32)
    error = decoded - original
    expected = (error**2).sum(), abs(error).max(), (original**2).sum()
    assert encoders.error_sums(source, data, decoded) == pytest.approx(expected, rel=1e-6)


def test_threads_do_not_disturb_each_other(ggml):
    slabs = [normal(40 + count, 1024).view(np.uint8) for count in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda slab: assert_same_bytes(ggml, "q6_K", "f32", slab), slabs))


def test_ggml_refuses_what_would_crash_it(ggml):
    with pytest.raises(ValueError, match="no type named"):
        ggml.type_id("q9_K")
    with pytest.raises(ValueError, match="no type number"):
        ggml.type_name(1000)
    with pytest.raises(ValueError, match="divides by 256"):
        ggml.quantize("q4_K", normal(1, 576))
    with pytest.raises(ValueError, match="importance matrix"):
        ggml.quantize("iq2_xxs", normal(1, 256))


CHECK = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.stages.quantize import certification
build = Build()
build.__dict__["folder"] = Path(sys.argv[1])  # in the real cache
ggml = Ggml(build)
with ThreadPoolExecutor(2) as pool:
    assert all(pool.map(lambda name: certification.agrees_with(ggml, name), sys.argv[2:]))
print("compiled" if "ggufmake.encoders.kernels" in sys.modules else "loaded")
"""


@pytest.fixture
def fresh_process(build, ggml, tmp_path):
    """Checks some types in a new process, on a copy of the package, and tells whether it had to compile."""
    shutil.copytree(Path(encoders.__file__).parents[1], tmp_path / "ggufmake")

    def run(*names, **variables):
        variables = {**os.environ, "PYTHONPATH": str(tmp_path), "GGUFMAKE_CACHE": str(tmp_path / "cache"), **variables}
        command = [sys.executable, "-c", CHECK, str(build.folder), *names]
        return subprocess.check_output(command, env=variables, cwd=tmp_path, text=True).strip()

    return run


def test_an_edit_recompiles_and_a_touch_does_not(fresh_process, tmp_path):
    source = tmp_path / "ggufmake/encoders/floats.py"
    assert fresh_process("q8_0") == "compiled"
    os.utime(source, (1, 1))
    assert fresh_process("q8_0") == "loaded"
    source.write_text(source.read_text() + "# edited\n")
    assert fresh_process("q8_0") == "compiled"


def test_damaged_machine_code_is_replaced(fresh_process, tmp_path):
    fresh_process("q8_0")
    (stored,) = tmp_path.glob("cache/encoders/*/*")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert [fresh_process("q8_0"), fresh_process("q8_0")] == ["compiled", "loaded"]


def test_processes_and_threads_can_fill_one_cache_together(fresh_process):
    with ThreadPoolExecutor(3) as pool:
        assert "compiled" in list(pool.map(lambda _: fresh_process("q8_0", "q8_0"), range(3)))
    assert fresh_process("q8_0") == "loaded"


def test_an_unusable_cache_folder_only_costs_time(fresh_process, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert fresh_process("q8_0") == "compiled"


def test_the_plainest_cpu_gives_the_same_bytes(fresh_process):
    names = [*encoders.TYPES - {*GRID_TYPES}, "iq1_s", "iq2_xxs"]
    assert fresh_process(*names, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "compiled"


def test_avx2_gives_the_same_bytes(fresh_process):
    cpu = Path("/proc/cpuinfo")
    if not cpu.exists() or "avx2" not in cpu.read_text().split():
        pytest.skip("this CPU has no AVX2")
    names = "q4_K", "iq4_nl", "iq1_m", "iq2_xs", "iq3_xxs"
    assert fresh_process(*names, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+avx2,+fma") == "compiled"
