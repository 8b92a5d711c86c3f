rule report:
    """Compare every configured type of one model, and recommend one."""
    input:
        origin=paths.BASE_MANIFEST,
        gguf=plan.each_quant(paths.QUANT),
        manifests=plan.each_quant(paths.QUANT_MANIFEST),
        stats=plan.each_quant(paths.STATS),
        smoke=plan.each_quant(paths.SMOKE),
        evaluation=plan.each_quant(paths.EVALUATION),
        speed=plan.each_quant(paths.SPEED),
        memory=paths.MEMORY,
        imatrix=measuring.imatrix_record,
    output:
        html=paths.REPORT,
        data=paths.REPORT_DATA,
        text=paths.REPORT_TEXT,
    log:
        "models/logs/{model}/report.log",
    benchmark:
        "models/logs/{model}/report.tsv"
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        mem_mb=500,
    shell:
        "{JOB} report.report:run --log {log:q} --origin {input.origin:q} --gguf {input.gguf:q} --stats {input.stats:q}"
        " --smoke {input.smoke:q} --evaluation {input.evaluation:q} --speed {input.speed:q} --memory {input.memory:q}"
        " --imatrix {input.imatrix:q} --html {output.html:q} --data {output.data:q} --text {output.text:q}"
