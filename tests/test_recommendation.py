from ggufmake.stages.report import gathering, tables
from ggufmake.stages.report.recommendation import recommend
from measurements import entry


def test_the_smallest_close_file_is_recommended_with_a_step_each_way():
    advice = recommend([entry("q2", 2, 0.9), entry("q3", 3, 0.2), entry("q4", 4, 0.04), entry("q8", 8, 0.001)])
    assert (
        advice["type"] == "q4"
        and "smallest file that stays close" in advice["reason"]
        and "divergence of 0.04;" in advice["reason"]
    )
    assert advice["notes"] == [
        "Short of memory? q3 saves 1.00 GB, at a mean KL divergence of 0.2.",
        "Room to spare? For 4.00 GB more, q8 has a mean KL divergence of 0.001.",
    ]


def test_noise_does_not_put_a_larger_file_first():
    advice = recommend([entry("q4_s", 4, 0.0503), entry("q4_m", 4.2, 0.0497)])
    assert advice["type"] == "q4_s" and advice["notes"] == [
        "Its quality is within the noise of q4_m, so they are not ranked."
    ]


def test_a_file_must_be_close_on_every_text():
    assert recommend([entry("q4", 4, 0.02, 0.2), entry("q5", 5, 0.01, 0.04)])["type"] == "q5"


def test_it_says_when_no_file_is_close_or_there_is_only_one():
    advice = recommend([entry("q2", 2, 0.9), entry("iq3", 3, 0.2), entry("q3", 3.2, 0.3)])
    assert (
        advice["type"] == "iq3" and "No file here stays close" in advice["reason"] and "more bits" in advice["reason"]
    )
    assert "only file measured" in recommend([entry("q5", 5, 0.01)])["reason"]


def test_a_faster_file_is_mentioned_only_beyond_the_noise_of_timing():
    assert "q5 generates 30% faster" in recommend([entry("iq4", 4, 0.04), entry("q5", 5, 0.01, speed=13)])["notes"][-1]
    assert "faster" not in str(recommend([entry("iq4", 4, 0.04), entry("q5", 5, 0.01, speed=10.3)]))


def test_a_trade_off_is_best_unless_a_file_no_larger_clearly_beats_it():
    entries = [entry("a", 3, 0.2), entry("b", 4, 0.04, speed=12), entry("c", 4.1, 0.0402), entry("d", 4.5, 0.08)]
    gathering.compare(entries)
    assert [each["quality"]["text 0"]["best_trade_off"] for each in entries] == [True, True, True, False]
    assert [each["quality"]["text 0"]["within_noise_of"] for each in entries] == [[], ["c"], ["b"], []]
    assert [each["speed"]["generation"]["best_trade_off"] for each in entries] == [True, True, False, False]


def test_a_figure_shows_only_the_digits_that_its_error_supports():
    pairs = [(0.0123456, 0.00071), (1605.8, 71.9), (5.8912, 0.123), (0, 0)]
    shown = [str(tables.estimate({"value": value, "error": error})) for value, error in pairs]
    assert shown == ["0.0123 ±0.0007", "1606 ±72", "5.89 ±0.12", "0.00 ±0.00"]
