use rule resolve_revision as resolve_adapter with:
    output:
        paths.ADAPTER_REVISION,
    log:
        "models/logs/{model}/resolve_adapter.log",
    benchmark:
        "models/logs/{model}/resolve_adapter.tsv"
    params:
        source=plan.adapter_setting("source"),
        revision=plan.adapter_setting("revision"),


rule download_adapter:
    """Fetch a PEFT adapter, or take stock of its folder."""
    input:
        revision=plan.adapter_revision,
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
        source=plan.adapter_setting("source"),
        state=plan.adapter_state,
    shell:
        "{JOB} download:adapter --log {log:q} --source={params.source:q} --revision {input.revision:q}"
        " --output {output:q}"


rule convert_adapter:
    """Make a GGUF adapter for the unquantized file, and prove it faithful."""
    input:
        paths.LLAMA_CPP.format(part="library"),
        paths.WEIGHTS,
        paths.BASE_MANIFEST,
        adapter=plan.separate_adapter,
        snapshot=paths.SNAPSHOT,
        vocab=paths.VOCAB,
        tokenizer=paths.TOKENIZER,
        base=paths.BASE,
    output:
        gguf=temp(paths.checked(paths.LORA)),
        manifest=temp(paths.checked(paths.LORA_MANIFEST)),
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
        llama_cpp=lambda _: plan.llama_cpp,
        fingerprint=plan.fingerprint("adapter"),
    shell:
        "{JOB} adapter:run --log {log:q} --snapshot {input.snapshot:q} --adapter {input.adapter:q}"
        " --vocab {input.vocab:q} --tokenizer {input.tokenizer:q} --base {input.base:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output.gguf:q}"


use rule name_unquantized as name_adapter with:
    input:
        gguf=paths.checked(paths.LORA),
        manifest=paths.checked(paths.LORA_MANIFEST),
    output:
        gguf=paths.LORA,
        manifest=paths.LORA_MANIFEST,
    params:
        fingerprint=plan.fingerprint("adapter"),
