rule smoke:
    """Generate from the model's prompts."""
    input:
        llama_cpp_parts("library", "template"),
        gguf=paths.QUANT,
        manifest=ancient(paths.QUANT_MANIFEST),
        projector=plan.projector,
    output:
        paths.SMOKE,
    log:
        "models/logs/{model}/smoke-{quant}.log",
    benchmark:
        "models/logs/{model}/smoke-{quant}.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("run briefly"),
    params:
        prompts=plan.prompts,
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} smoke:run --log {log:q} --gguf {input.gguf:q} --prompts {params.prompts:q}"
        " --projector {input.projector:q} --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output:q}"
