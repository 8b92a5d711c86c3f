from ggufmake import paths
from ggufmake.run import hooks
from ggufmake.run.environment import CONDA, job_command
from ggufmake.run.sizing import Sizing

plan = hooks.begin(workflow)
sizing = Sizing(workflow)
JOB = job_command(workflow)


wildcard_constraints:
    model=plan.model_pattern,
    quant=plan.quant_pattern,


rule all:
    input:
        expand(paths.SUMMARY, model=plan.default_models),


include: "rules/llama_cpp.smk"
include: "rules/download.smk"
include: "rules/pad_vocab.smk"
include: "rules/convert.smk"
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


onstart:
    hooks.check_disk(plan, workflow)


onsuccess:
    hooks.report(plan, workflow)


onerror:
    hooks.report_failures(workflow)
