rule stats:
    """Measure each tensor against the unquantized file."""
    input:
        llama_cpp_parts("library"),
        base=paths.BASE,
        gguf=paths.QUANT,
        manifest=ancient(paths.QUANT_MANIFEST),
    output:
        json=paths.STATS,
        table=paths.STATS_TABLE,
    log:
        "models/logs/{model}/stats-{quant}.log",
    benchmark:
        "models/logs/{model}/stats-{quant}.tsv"
    localrule: True
    conda:
        CONDA
    threads: sizing.local_threads
    resources:
        **sizing.resources("bookkeeping"),
    params:
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} stats:run --log {log:q} --base {input.base:q} --gguf {input.gguf:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output.json:q} --text {output.table:q}"
