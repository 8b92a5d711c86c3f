"""Made-up measurements, in the form that a report has them."""

import numpy as np

DIFFICULTY = np.random.default_rng(0).lognormal(sigma=0.3, size=32)


def entry(quant, gigabytes, *kls, speed=10.0):
    """A file with this mean KL divergence on each text, give or take a tenth on each run."""
    random, quality = np.random.default_rng(list(quant.encode())), {}
    for number, kl in enumerate(kls):
        runs = DIFFICULTY * random.lognormal(sigma=0.1, size=32)
        quality[f"text {number}"] = {"kl": {"value": kl}, "kl_by_run": list(kl * runs / runs.mean())}
    rates = {kind: {"value": speed, "error": 0.01} for kind in ("generation", "prompt")}
    return {"type": quant, "size": gigabytes * 1e9, "quality": quality, "speed": rates}
