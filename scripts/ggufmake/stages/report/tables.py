"""The table of figures and the words around it, which the page and the console share."""

import math
import textwrap
from dataclasses import dataclass

from tabulate import tabulate

from ggufmake import console
from ggufmake.measurements import AnyScore, Estimate, EvaluationText
from ggufmake.stages.imatrix import coverage
from ggufmake.stages.report.contents import FileEntry, Report, TextEntry
from ggufmake.stages.report.gathering import rates

CONSOLE_WIDTH = 79
KEY_FIGURES = ("mean KL", "same top token, %", "mean cosine", "top-ten overlap, %")
CONSOLE_COLUMNS = ("type", "size", "memory", *KEY_FIGURES)


@dataclass(frozen=True)
class Cell:
    text: str
    order: float | str
    error: str = ""

    def __str__(self) -> str:
        return f"{self.text} ±{self.error}" if self.error else self.text


def estimate(figure: Estimate, scale: float = 1) -> Cell:
    """With only the digits that its standard error supports."""
    value, error = scale * figure["value"], scale * figure["error"]
    places = min(6, max(0, -math.floor(math.log10(error / 3)))) if error > 0 else 2
    return Cell(f"{value:.{places}f}", value, f"{error:.{places}f}")


def quality(score: AnyScore) -> dict[str, Cell]:
    """The figures that its kind of model has, the main one first."""
    if "kl" in score:
        return {
            "mean KL": estimate(score["kl"]),
            "99% KL": estimate(score["kl_99"]),
            "perplexity": estimate(score["perplexity"]),
            "same top token, %": estimate(score["same_top"], 100),
        }
    return {
        "mean cosine": estimate(score["cosine"]),
        "lowest cosine": Cell(f"{score['lowest_cosine']:.4f}", score["lowest_cosine"]),
        "top-ten overlap, %": estimate(score["top_ten_overlap"], 100),
        "same top result, %": estimate(score["same_top"], 100),
    }


def row(entry: FileEntry, text: str) -> dict[str, Cell]:
    score, speeds = entry["quality"][text], reversed(rates(entry["speed"]).items())
    ties = ", ".join(score["within_noise_of"])
    return {
        "type": Cell(entry["type"], entry["type"]),
        "size": Cell(console.size(entry["size"]), entry["size"]),
        "bits per weight": Cell(f"{entry['bits_per_weight']:.2f}", entry["bits_per_weight"]),
        "memory": Cell(console.size(entry["memory"]), entry["memory"]),
        **quality(score),
        **{f"{kind}, tokens/s": estimate(rate) for kind, rate in speeds},
        "within noise of": Cell(ties, ties),
    }


def explain_figures(about: EvaluationText) -> str:
    if "queries" not in about:
        return (
            "KL divergence is how far a file's next-token probabilities lie from the unquantized model's: "
            "0 means the same. The top token is the one that a model finds likeliest."
        )
    compared = "scores for a query, less their mean," if "shortlist" in about else "embedding of a text"
    return (
        f"The cosine compares a file's {compared} with the unquantized model's: 1 means the same. "
        "The overlap is the share of the unquantized model's ten best documents that the file also puts in its top ten."
    )


def describe_text(about: TextEntry) -> str:
    if "queries" in about:
        origin = f"from the start of {about['source']}" if about["source"] else "from ggufmake's own sample"
        ranked = f" Each query ranks the {about['shortlist']} most like it in spelling." if "shortlist" in about else ""
        return f"{about['queries']:,} queries and {about['passages']:,} documents {origin}.{ranked}"
    origin = f"from the start of {about['source']}" if about["source"] else "that the unquantized model wrote itself"
    return (
        f"{about['tokens']:,} tokens scored, in {console.counted(about['passages'], 'passage')} {origin}. "
        f"The unquantized model's perplexity on them is {estimate(about['reference_perplexity'])}."
    )


def describe_costs(report: Report) -> str:
    speeds, memory = [entry["speed"] for entry in report["files"]], report["memory"]
    machines = sorted({f"{console.counted(speed['threads'], 'thread')} of {speed['hardware']}" for speed in speeds})
    reply = f" and a reply of {speeds[0]['generation']['tokens']}" if "generation" in speeds[0] else ""
    return (
        f"Memory is for a context of {memory['context']:,} tokens: the file, {console.size(memory['cache'])} of cache "
        f"and {console.size(memory['buffers'])} of buffers. Speed is llama-bench's, for a prompt of "
        f"{speeds[0]['prompt']['tokens']} tokens{reply}, on "
        f"{' or '.join(machines)}.{' Speeds from different machines do not compare.' * (len(machines) > 1)} "
        "Each ± is one standard error."
    )


def describe_imatrix(report: Report) -> str:
    if not (record := report["imatrix"]):
        return "No file here uses an importance matrix."
    users = [entry["type"] for entry in report["files"] if entry["imatrix"]]
    who = "every file" if len(users) == len(report["files"]) else ", ".join(users)
    origin = f"from {record['corpus']['tokens']:,} tokens" if record["corpus"] else "which was supplied"
    gaps = len(coverage.describe(record))
    reach = f"missed {gaps} of {record['tensors']} tensors, in whole or in part" if gaps else "reached every tensor"
    return f"The importance matrix {record['file']}, {origin}, guides {who}. Its text {reach}."


def for_console(report: Report) -> str:
    def wrapped(text: str) -> str:
        return textwrap.fill(text, CONSOLE_WIDTH, break_on_hyphens=False)

    advice, blocks = report["recommendation"], []
    for name, about in report["texts"].items():
        rows = [row(entry, name) for entry in report["files"]]
        main_speed = next(iter(rates(report["files"][0]["speed"])))
        columns = [*(key for key in rows[0] if key in CONSOLE_COLUMNS), f"{main_speed}, tokens/s"]
        headers = [textwrap.fill(column, 9, break_long_words=False) for column in columns]
        cells = [[str(each[key]) if key in KEY_FIGURES else each[key].text for key in columns] for each in rows]
        table = tabulate(cells, headers, disable_numparse=True)
        blocks += [wrapped(f"{report['model']} on the text {name}: {describe_text(about)}"), table]
    blocks.append(wrapped(f"{describe_costs(report)} {describe_imatrix(report)}"))
    blocks.append("\n".join(map(wrapped, [f"Use {advice['type']}. {advice['reason']}", *advice["notes"]])))
    return console.inert("\n\n".join(blocks) + "\n")
