rule convert:
    """Make the unquantized GGUF, and prove it faithful."""
    input:
        llama_cpp_parts("library", "template"),
        ancient(plan.projector),
        snapshot=paths.SNAPSHOT,
        adapter=plan.merged_adapter,
        vocab=paths.VOCAB,
        tokenizer=paths.TOKENIZER,
    output:
        gguf=paths.BASE,
        manifest=paths.BASE_MANIFEST,
    log:
        "models/logs/{model}/convert.log",
    benchmark:
        "models/logs/{model}/convert.tsv"
    wildcard_constraints:
        model=plan.pattern_of_models(from_gguf=False),
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("convert"),
    params:
        settings=plan.conversion_settings,
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} convert.convert:run --log {log:q} --name {wildcards.model:q} --snapshot {input.snapshot:q}"
        " --adapter {input.adapter:q} --vocab {input.vocab:q} --tokenizer {input.tokenizer:q}"
        " --settings {params.settings:q} --llama_cpp {params.llama_cpp:q} --threads {threads}"
        " --output {output.gguf:q}"


rule import_gguf:
    """Take a source that is an unquantized GGUF already."""
    input:
        llama_cpp_parts("library"),
        snapshot=paths.SNAPSHOT,
    output:
        gguf=paths.BASE,
        manifest=paths.BASE_MANIFEST,
    log:
        "models/logs/{model}/import_gguf.log",
    benchmark:
        "models/logs/{model}/import_gguf.tsv"
    wildcard_constraints:
        model=plan.pattern_of_models(from_gguf=True),
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("convert"),
    params:
        settings=plan.conversion_settings,
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} convert.imported:run --log {log:q} --name {wildcards.model:q} --snapshot {input.snapshot:q}"
        " --settings {params.settings:q} --llama_cpp {params.llama_cpp:q} --threads {threads}"
        " --output {output.gguf:q}"
