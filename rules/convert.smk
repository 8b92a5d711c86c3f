rule convert:
    """Make the unquantized GGUF, and prove it faithful."""
    input:
        paths.LLAMA_CPP.format(part="library"),
        paths.LLAMA_CPP.format(part="template"),
        paths.WEIGHTS,
        snapshot=paths.SNAPSHOT,
        adapter=plan.merged_adapter,
        vocab=paths.VOCAB,
        tokenizer=paths.TOKENIZER,
    output:
        gguf=temp(paths.checked(paths.BASE)),
        manifest=temp(paths.checked(paths.BASE_MANIFEST)),
    log:
        "models/logs/{model}/convert.log",
    benchmark:
        "models/logs/{model}/convert.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("convert"),
    params:
        settings=plan.conversion_settings,
        llama_cpp=lambda _: plan.llama_cpp,
        fingerprint=plan.fingerprint("convert"),
    shell:
        "{JOB} convert:run --log {log:q} --name {wildcards.model:q} --snapshot {input.snapshot:q}"
        " --adapter {input.adapter:q} --vocab {input.vocab:q} --tokenizer {input.tokenizer:q}"
        " --settings {params.settings:q} --llama_cpp {params.llama_cpp:q} --threads {threads}"
        " --output {output.gguf:q}"


rule name_unquantized:
    """Snakemake deletes a rule's old outputs when it starts. This one starts once their successors are checked."""
    input:
        gguf=paths.checked(paths.BASE),
        manifest=paths.checked(paths.BASE_MANIFEST),
    output:
        gguf=paths.BASE,
        manifest=paths.BASE_MANIFEST,
    priority: 100
    localrule: True
    threads: 0
    params:
        fingerprint=plan.fingerprint("convert"),
    shell:
        "mv {input.gguf:q} {output.gguf:q} && mv {input.manifest:q} {output.manifest:q}"
