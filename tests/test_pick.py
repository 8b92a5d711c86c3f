import json
import subprocess

import pytest

import gguf_variants
from ggufmake.commands import pick
from ggufmake.commands import type_search as search
from ggufmake.driver.disk import ROUGH_BITS
from ggufmake.errors import UserError
from ggufmake.llama import forecast, memory
from ggufmake.named_types import LARGE_HEADS
from ggufmake.stages.evaluate.comparison import Tolerance
from imatrices import write_imatrix
from measurements import entry

BASE = "models/gguf/tiny.gguf"
SIZES = {quant: ROUGH_BITS[quant] for quant in search.TYPES if quant not in LARGE_HEADS}


class Trials(list):
    """Each bit divides the divergence by four, and an IQ type is worth `bonus` more bits. Lists what was measured."""

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def kl(self, quant):
        return 30 * 4.0 ** -(SIZES[quant] + self.bonus * quant.startswith("iq"))

    def __call__(self, quant):
        self += [quant] if quant not in self else []
        return entry(quant, 1, self.kl(quant))["quality"]


def up_to(bits):
    return {quant: size for quant, size in SIZES.items() if size <= bits}


@pytest.mark.parametrize(("bits", "expected"), [(9, "q8_0"), (5.65, "q5_k_s"), (4.5, "iq4_xs"), (4.35, "q3_k_l")])
def test_where_size_decides_nothing_is_measured(bits, expected):
    trials = Trials()
    assert search.best(up_to(bits), trials) == expected and trials == []


@pytest.mark.parametrize(("bonus", "expected"), [(0, "q3_k_m"), (0.3, "iq3_m"), (0.6, "iq3_m")])
def test_close_rivals_are_measured_and_a_tie_goes_to_the_smaller(bonus, expected):
    trials = Trials(bonus)
    assert search.best(up_to(4), trials) == expected and sorted(trials) == ["iq3_m", "q3_k_m"]


def test_a_large_head_is_offered_only_between_its_plain_type_and_the_next_width():
    sizes = {"q3_k_l": 43, "q3_k_xl": 50, "q4_k_m": 49, "q4_k_l": 53, "q5_k_m": 57, "q5_k_l": 57, "q8_0": 85}
    assert sizes.keys() - search.worthwhile(sizes).keys() == {"q3_k_xl", "q5_k_l"}


def test_a_smaller_file_of_the_next_width_is_not_missed():
    sizes, trials = {"q2_k": 195, "q3_k_l": 208, "iq4_xs": 199, "q4_k_m": 213}, Trials()
    assert search.smallest(sizes, trials, Tolerance(trials.kl("q3_k_l"))) == "iq4_xs"


def test_a_kl_limit_tries_widths_and_then_variants():
    trials = Trials()
    assert search.smallest(SIZES, trials, Tolerance(trials.kl("q4_k_s"))) == "q4_k_s"
    assert trials == ["q4_k_m", "q3_k_l", "q4_k_s", "iq4_xs"]


@pytest.mark.parametrize("bonus", [0, 0.25])
def test_every_kl_limit_gets_the_smallest_type_that_meets_it(bonus):
    for limit in map(Trials(bonus).kl, SIZES):
        trials = Trials(bonus)
        found = search.smallest(SIZES, trials, Tolerance(limit))
        assert trials.kl(found) <= limit and len(trials) < len(SIZES) / 2
        assert SIZES[found] == min(size for quant, size in SIZES.items() if trials.kl(quant) <= limit)
    assert search.smallest(up_to(5), Trials(bonus), Tolerance(Trials().kl("q6_k"))) is None


@pytest.mark.parametrize(("quant", "weighted"), [("q4_k_m", False), ("q4_0", False), ("q4_0", True), ("q2_k_s", True)])
def test_a_forecast_is_the_files_size_to_within_a_kilobyte(built, build, quant, weighted):
    def deep(name, values):  # an imatrix changes q4_0's plan only for the first eighth of the layers
        return {name.replace("blk.0", f"blk.{n}"): values for n in (0, *range(2, 8))}

    base = gguf_variants.rewrite(built / BASE, built / "deep.gguf", {"llama.block_count": 8}, deep)
    base.replace(built / BASE)
    options = ["--imatrix", write_imatrix(built)] if weighted else []
    subprocess.run([build.quantizer(), *options, built / BASE, built / "out", quant], check=True, capture_output=True)
    assert 0 <= forecast.size(build, built / BASE, quant, weighted) - (built / "out").stat().st_size < 1000


def built_types(work):
    return {path.stem.removeprefix("tiny-") for path in (work / "models/gguf").glob("tiny-*.gguf")}


def test_a_memory_limit_builds_only_the_file_that_it_picks(built, build):
    needs = memory.overhead(build, built / BASE, 512).total(forecast.size(build, built / BASE, "q6_k", False))
    output = built.make("pick", "tiny", "--memory", needs - 1, "--context", 512)
    assert output.splitlines()[-1] == "models/gguf/tiny-q5_k_l.gguf" and "context of 512 tokens" in output
    assert built_types(built) == {"q4_k_m", "q5_k_l"} and not (built / "models/evaluation").exists()


def test_a_kl_limit_is_met_by_measurement_or_refused(built):
    built.configure(evaluation={"effort": 0.1})
    output = built.make("pick", "tiny", "--kl", "0.0005")
    assert output.splitlines()[-1] == "models/gguf/tiny-q8_0.gguf"
    assert built_types(built) == {"q4_k_m", "q5_k_l", "q6_k_l", "q8_0"}
    limit = (built / "models/gguf/tiny-q4_k_m.gguf").stat().st_size + 1000
    assert "The nearest, q4_k_m, has" in built.refuse("pick", "tiny", "--kl", "0.0005", "--size", limit)


def test_a_source_needs_no_config_and_the_json_is_all_that_stdout_holds(built, tiny):
    (built / "config.yaml").unlink()
    result = json.loads(built.make("pick", tiny, "--size", "1.2MB", "--json", stderr=None))
    (picked,) = (each for each in result["candidates"] if each["type"] == result["type"])
    assert result["file"] == "models/gguf/tiny-q4_k_m.gguf" and picked["fits"]
    assert 0 <= picked["size"] - (built / result["file"]).stat().st_size < 1000


def test_a_limit_that_nothing_meets_names_the_smallest_type(built):
    assert "No type fits. The smallest, iq1_s" in built.refuse("pick", "tiny", "--size", "1kB")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("tiny", "Give a limit"),
        ("tiny --memory lots", "lots is not a size"),
        ("tiny --memory 1,5GB", "1,5GB is not a size"),
        ("tiny --kl nan", "above zero"),
        ("tiny --overlap 90", "up to 1"),
        ("tniy --size 1GB", "Did you mean tiny"),
    ],
)
def test_a_mistaken_command_is_explained(work, monkeypatch, arguments, complaint):
    work.configure(models={"tiny": "someone/tiny"})
    monkeypatch.chdir(work.path)
    with pytest.raises(UserError, match=complaint):
        pick.pick(arguments.split())
