from ggufmake import paths
from ggufmake.driver import hooks
from ggufmake.driver.environment import CONDA, job_command
from ggufmake.driver.sizing import Sizing
from ggufmake.driver.snakemake_internals import Workflow

this_run = Workflow(workflow)
plan = hooks.begin(this_run)
sizing = Sizing(this_run, plan.config.build)
JOB = job_command(this_run.uses_conda)


wildcard_constraints:
    model=plan.model_pattern,
    quant=plan.quant_pattern,


rule all:
    input:
        plan.default_targets(),


include: "rules/llama_cpp.smk"
include: "rules/download.smk"
include: "rules/pad_vocab.smk"
include: "rules/convert.smk"
include: "rules/projector.smk"
include: "rules/adapter.smk"
include: "rules/imatrix.smk"
include: "rules/quantize.smk"
include: "rules/recipe.smk"
include: "rules/stats.smk"
include: "rules/smoke.smk"
include: "rules/summary.smk"
include: "rules/evaluate.smk"
include: "rules/report.smk"
include: "rules/publish.smk"
include: "rules/misspelt_targets.smk"
