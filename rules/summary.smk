rule summarize_model:
    """Sum up every configured type of one model."""
    input:
        gguf=plan.each_quant(paths.QUANT),
        manifests=plan.each_quant(paths.QUANT_MANIFEST),
        stats=plan.each_quant(paths.STATS),
        smoke=plan.each_quant(paths.SMOKE),
        lora=plan.lora,
        projector=plan.projector,
    output:
        paths.SUMMARY,
    log:
        "models/logs/{model}/summary.log",
    benchmark:
        "models/logs/{model}/summary.tsv"
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        mem_mb=200,
    shell:
        "{JOB} summary:run --log {log:q} --gguf {input.gguf:q} --stats {input.stats:q} --smoke {input.smoke:q}"
        " --projector {input.projector:q} --output {output:q}"


use rule summarize_model as summarize_file with:
    output:
        paths.QUANT_SUMMARY,
    log:
        "models/logs/{model}/summary-{quant}.log",
    benchmark:
        "models/logs/{model}/summary-{quant}.tsv"
