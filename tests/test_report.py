import copy
import math
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import tiny_models
from ggufmake import console
from ggufmake.driver.disk import ROUGH_BITS
from ggufmake.named_types import SETS
from ggufmake.stages.report import gathering
from ggufmake.stages.report import page as report_page
from workfolder import rules_in, steps_in

PAGE, DATA = "models/reports/tiny/index.html", "models/reports/tiny/index.json"
TYPES = ["q2_k_s", "q4_k_m", "q8_0"]
JAPANESE = "AIによって私達の暮らしはどのように変わりますか？"
MARKUP = '</script></p><img src="x.png" onerror="document.title=1"><b id="bold">{{ 7 * 7 }} &amp; $x$</b>'
TEXTS = {"self-written": "self", f"日本語 {MARKUP}": "private/notes.txt"}
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def reported(_converted, tmp_path_factory):
    work = _converted.copy(tmp_path_factory.mktemp("reported") / "work")
    (work / "private").mkdir()
    (work / "private/notes.txt").write_text(" ".join(tiny_models.corpus()).replace("\0", ""))
    work.configure(quants=TYPES[::-1], evaluation={"effort": 0.25, "context": 1024, "texts": TEXTS})
    work.configure_model(calibration_tokens=512, prompts=[{"chat": JAPANESE, "max_tokens": 12}])
    work.printed = work.make(PAGE)
    return work


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@contextmanager
def opened(browser, path, width=1280):
    """Fails if the page asks for anything but itself, or has an error."""
    with browser.new_context(viewport={"width": width, "height": 900}, offline=True) as context:
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        yield page
        assert requests == [path.as_uri()] and errors == []


def test_the_json_holds_every_measurement_and_both_texts_rank_the_files_alike(reported):
    data = reported.json(DATA)
    assert [entry["type"] for entry in data["files"]] == TYPES
    for text in TEXTS:
        low, middle, high = (entry["quality"][text] for entry in data["files"])
        for worse, better in ((low, middle), (middle, high)):
            assert worse["kl_99"]["value"] > worse["kl"]["value"] > 3 * better["kl"]["value"] > 0
            assert worse["same_top"]["value"] < better["same_top"]["value"]
    for entry in data["files"]:
        assert entry["size"] == (reported / "models/gguf" / entry["file"]).stat().st_size
        assert entry["memory"] == entry["size"] + data["memory"]["cache"] + data["memory"]["buffers"]
        assert entry["speed"]["prompt"]["value"] > 0 and entry["speed"]["generation"]["value"] > 0
    assert data["memory"]["context"] == 1024 and data["recommendation"]["type"] == "q4_k_m"
    assert [entry["imatrix"] for entry in data["files"]] == [True, False, False]


def test_the_run_ends_with_the_table_and_says_which_texts_it_used(reported):
    table = (reported / "models/reports/tiny/index.txt").read_text()
    assert table in reported.printed and "Use q4_k_m." in table
    assert len(re.findall(r"^q\w+ +[\d.]+ MB .*±", table, re.MULTILINE)) == len(TYPES) * len(TEXTS)
    words = " ".join(table.split())
    assert "that the unquantized model wrote itself" in words and "from the start of notes.txt" in words
    assert not any("private" in (reported / name).read_text() for name in (PAGE, DATA))


def test_no_job_runs_beside_a_timing(reported):
    running, timings = {}, 0
    events = r"^(?:local)?rule (\w+):.*?jobid: (\d+)|^Finished jobid: (\d+)"
    log = max((reported / ".snakemake/log").iterdir()).read_text()
    for rule, started, finished in re.findall(events, log, re.MULTILINE | re.DOTALL):
        if finished:
            running.pop(finished)
        else:
            running[started], timings = rule, timings + (rule == "speed")
            working = list(running.values())
            assert "speed" not in working or working == ["speed"]
    assert timings == len(TYPES)


def test_another_type_is_the_only_one_evaluated(reported, tmp_path):
    work = reported.copy(tmp_path / "work")
    work.configure(quants=[*TYPES, "copy"])
    output = work.make(PAGE)
    assert rules_in(output) == {"quantize", "stats", "smoke", "score", "evaluate", "speed", "report"}
    assert {word for step in steps_in(output) for word in step.split()} & {*TYPES, "copy"} == {"copy"}
    assert work.json(DATA)["files"][3]["quality"]["self-written"]["same_top"]["value"] == 1


def test_each_setting_redoes_only_what_it_decides(reported, tmp_path):
    work = reported.copy(tmp_path / "work")
    work.configure(evaluation={"effort": 0.25, "context": 512, "texts": {"renamed": "self"}})
    assert work.stale(PAGE) == {"memory", "evaluate", "report"}

    work.configure(evaluation={"effort": 0.25, "context": 1024, "texts": TEXTS})
    (work / "private/notes.txt").write_text("Other words. " * 500)
    output = work.make(PAGE, "--dry-run")
    assert rules_in(output) == {"passages", "reference", "score", "evaluate", "report"}
    assert not any("self" in step.split() for step in steps_in(output))

    work.configure(evaluation={"effort": 2, "context": 1024})
    assert work.stale(PAGE) == {"passages", "reference", "score", "evaluate", "speed", "report"}


def test_the_page_shows_the_data_and_sorts_it(reported, browser):
    data = reported.json(DATA)
    with opened(browser, reported / PAGE) as page:
        assert data["recommendation"]["reason"] in page.inner_text("#recommendation")
        assert page.locator("figure svg").count() == len(TEXTS) + 2
        for quant in TYPES:
            assert page.locator(f"#chart0-best-{quant}").count() == page.locator(f"#chart0-error-{quant}").count() == 1
        assert page.locator("#tensors details[open] td", has_text="q6_K").count() == sum(
            tensor["type"] == "q6_K" for tensor in data["files"][1]["tensors"]
        )
        assert page.locator("#checks .passed").count() == len(data["files"][0]["checks"])

        table = page.locator(".figures").first
        column = table.locator("tbody td:first-child")
        assert column.all_inner_texts() == TYPES
        assert table.locator("tbody td:nth-child(2)").last.inner_text() == console.size(data["files"][2]["size"])
        table.get_by_role("button", name="mean KL").click()
        assert column.all_inner_texts() == TYPES[::-1]
        page.keyboard.press("Enter")
        assert column.all_inner_texts() == TYPES
        for _ in range(2):
            table.get_by_role("button", name="type").click()
        assert column.all_inner_texts() == TYPES[::-1]


@pytest.mark.parametrize("width", [1280, 360], ids=["desktop", "phone"])
def test_a_models_words_stay_text_and_fit_the_screen(reported, browser, tmp_path, width):
    data, said = reported.json(DATA), f"{MARKUP}\n私達の暮らしは便利になります。{'x' * 300}"
    data["model"] = f"モデル{MARKUP}"
    data["imatrix"] |= {"file": MARKUP, "unreached_tensors": [MARKUP]}
    for entry in data["files"]:
        entry["replies"][0]["text"] = said
        entry["checks"]["logits"] = {"result": "not run", "reason": MARKUP}
        entry["tensors"][0] |= {"name": MARKUP, "fallback": MARKUP, "shape": [2, 2]}
    (tmp_path / "page.html").write_text(report_page.render(data), encoding="utf-8")
    with opened(browser, tmp_path / "page.html", width) as page:
        assert page.locator("img, #bold").count() == 0 and page.locator("script").count() == 1
        assert page.inner_text("h1") == data["model"] and page.inner_text("#replies h3") == JAPANESE
        assert page.locator("#replies p.said").all_inner_texts() == [said] * len(TYPES)
        assert page.inner_text("#checks .not-passed") == "not run"
        assert page.evaluate("document.documentElement.scrollWidth") == width
        first, second = (page.locator("#replies article").nth(index).bounding_box() for index in (0, 1))
        assert (first["y"] == second["y"]) == (width > 600)


GEOMETRY = """svg => {
    const box = element => {
        const { left, top, right, bottom } = element.getBoundingClientRect();
        return [left, top, right, bottom];
    };
    const ends = path => [0, path.getTotalLength()].map(at => {
        const { x, y } = path.getPointAtLength(at).matrixTransform(path.getScreenCTM());
        return [x, y];
    });
    const all = (kinds, inner, measure) => Object.fromEntries([...svg.querySelectorAll("g[id]")].flatMap(group => {
        const found = group.id.match(`^chart\\\\d+-(?:${kinds})-(.*)`);
        return found ? [[found[1], measure(group.querySelector(inner))]] : [];
    }));
    return [box(svg), all("name", "text", box), all("best|beaten", "use", box), all("line", "path", ends)];
}"""


def with_more_types(data, quants, floor):
    """The report of a 7B model. In a narrow one, no type comes below a `floor` of bits, so the points crowd."""
    random, (model, *_) = np.random.default_rng(0), data["files"]
    entries = []
    for quant in quants:
        bits = max(ROUGH_BITS[quant], floor + ROUGH_BITS[quant] / 20)
        entry = copy.deepcopy(model) | {"type": quant, "size": int(bits * 7e9 / 8)}
        kl = 30 * 4.0**-bits * random.lognormal(sigma=0.15)
        for score in entry["quality"].values():
            score["kl"] = {"value": kl, "error": kl / 20}
        for rate in gathering.rates(entry["speed"]).values():
            rate |= {"value": 100 / bits * random.lognormal(sigma=0.1), "error": 0.3}
        entries.append(entry)
    return data | {"files": sorted(entries, key=lambda entry: entry["size"])}


def gap(box, spot):
    return math.dist(np.clip(spot, box[:2], box[2:]), spot)


@pytest.mark.parametrize(("quants", "floor"), [(SETS["static"][:9], 4.5), (SETS["full"], 0), (SETS["full"], 4.5)])
def test_every_name_in_a_chart_is_legible_and_plainly_its_own_points(reported, browser, tmp_path, quants, floor):
    (tmp_path / "page.html").write_text(
        report_page.render(with_more_types(reported.json(DATA), quants, floor)), "utf-8"
    )
    with opened(browser, tmp_path / "page.html") as page:
        charts = [chart.evaluate(GEOMETRY) for chart in page.locator("figure svg").all()]
    assert len(charts) == len(TEXTS) + 2
    for frame, names, markers, lines in charts:
        spots = {quant: np.reshape(box, (2, 2)).mean(axis=0) for quant, box in markers.items()}
        assert names.keys() == spots.keys() == {*quants}
        for quant, box in names.items():
            assert box[3] - box[1] >= 11 and gap(frame, box[:2]) == gap(frame, box[2:]) == 0
            for other, theirs in names.items():
                overlap = np.minimum(box[2:], theirs[2:]) - np.maximum(box[:2], theirs[:2])
                assert other == quant or overlap.min() < 1, (quant, other)
            nearest_other = min(gap(box, spot) for other, spot in spots.items() if other != quant)
            if quant in lines:
                assert math.dist(lines[quant][0], spots[quant]) < 1 and gap(box, lines[quant][1]) < 5 < nearest_other
            else:
                assert 1.5 * gap(box, spots[quant]) < nearest_other, quant
