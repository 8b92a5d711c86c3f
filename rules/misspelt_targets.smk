# These match only what no real rule does, and never run: they end the run with the nearest right name.


rule unknown_gguf:
    input:
        plan.explain_unknown,
    output:
        "models/gguf/{name}",
    wildcard_constraints:
        name=plan.unknown_gguf_pattern(),


rule unknown_report:
    input:
        plan.explain_unknown,
    output:
        "models/reports/{name}",
    wildcard_constraints:
        name=plan.unknown_report_pattern(),
