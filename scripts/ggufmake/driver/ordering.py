"""Tells a run's quantize jobs of each other, so that the first of a model can encode for them all."""

import json
from pathlib import Path

from ggufmake.driver.freshness import Freshness, Need
from ggufmake.driver.step import Step
from ggufmake.stages.quantize.orders import Order

_placed: set[Step] = set()


def _order(step: Step) -> Order:
    base, *made = step.inputs
    supplied = step.arguments["imatrix"]
    imatrix = str(Path(supplied)) if supplied else next(iter(made), None)
    variant = json.loads(step.arguments["variant"])
    return Order(Path(step.outputs[0]).name, base, imatrix, step.wildcards["quant"].lower(), variant)


def place_orders(starting: Step, freshness: Freshness) -> None:
    """Once for each file that is certain to be made, and that reads the same files as the job that is starting."""
    for step, verdict in freshness.pending.items():
        is_alike = step.rule == starting.rule == "quantize" and step.inputs == starting.inputs
        if is_alike and verdict.need is Need.RUN and step not in _placed:
            _order(step).place()
            _placed.add(step)
