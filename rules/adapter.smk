use rule resolve_revision as resolve_adapter with:
    output:
        paths.ADAPTER_REVISION,
    log:
        "models/logs/{model}/resolve_adapter.log",
    benchmark:
        "models/logs/{model}/resolve_adapter.tsv"
    params:
        source=plan.adapter_source.location,
        revision=plan.adapter_source.revision,
        commit=plan.adapter_source.lost_commit,


rule download_adapter:
    """Fetch a PEFT adapter, or take stock of its folder."""
    input:
        revision=plan.adapter_source.commit_file,
    output:
        paths.ADAPTER_SNAPSHOT,
    log:
        "models/logs/{model}/download_adapter.log",
    benchmark:
        "models/logs/{model}/download_adapter.tsv"
    priority: 50
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        **sizing.resources("bookkeeping"),
    params:
        source=plan.adapter_source.location,
    shell:
        "{JOB} download:adapter --log {log:q} --source={params.source:q} --revision {input.revision:q}"
        " --output {output:q}"


rule convert_adapter:
    """Make a GGUF adapter for the unquantized file, and prove it faithful."""
    input:
        llama_cpp_parts("library"),
        origin=ancient(paths.BASE_MANIFEST),
        adapter=plan.separate_adapter,
        snapshot=ancient(paths.SNAPSHOT),
        vocab=ancient(paths.VOCAB),
        tokenizer=ancient(paths.TOKENIZER),
        base=paths.BASE,
    output:
        gguf=paths.LORA,
        manifest=paths.LORA_MANIFEST,
    log:
        "models/logs/{model}/convert_adapter.log",
    benchmark:
        "models/logs/{model}/convert_adapter.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("convert"),
    params:
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} adapter:run --log {log:q} --snapshot {input.snapshot:q} --adapter {input.adapter:q}"
        " --vocab {input.vocab:q} --tokenizer {input.tokenizer:q} --base {input.base:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output.gguf:q}"
