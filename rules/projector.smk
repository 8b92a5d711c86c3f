rule projector:
    """Make the file that turns pictures or sound into embeddings, and prove it faithful."""
    input:
        llama_cpp_parts("library", "template", "multimodal"),
        snapshot=paths.SNAPSHOT,
        adapter=plan.merged_adapter,
        vocab=ancient(paths.VOCAB),
        tokenizer=ancient(paths.TOKENIZER),
    output:
        gguf=paths.PROJECTOR,
        manifest=paths.PROJECTOR_MANIFEST,
    log:
        "models/logs/{model}/projector.log",
    benchmark:
        "models/logs/{model}/projector.tsv"
    wildcard_constraints:
        model=plan.pattern_of_models(from_gguf=False),
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("convert"),
    params:
        settings=plan.projector_settings,
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} projector.projector:run --log {log:q} --name {wildcards.model:q} --snapshot {input.snapshot:q}"
        " --adapter {input.adapter:q} --vocab {input.vocab:q} --tokenizer {input.tokenizer:q}"
        " --settings {params.settings:q} --llama_cpp {params.llama_cpp:q} --threads {threads}"
        " --output {output.gguf:q}"


rule quantize_projector:
    """Make a q8_0 projector."""
    input:
        llama_cpp_parts("library", "quantize", "multimodal"),
        projector=paths.PROJECTOR,
        origin=ancient(paths.PROJECTOR_MANIFEST),
        base=ancient(paths.BASE),
    output:
        gguf=paths.SMALL_PROJECTOR,
        manifest=paths.SMALL_PROJECTOR_MANIFEST,
    log:
        "models/logs/{model}/quantize_projector.log",
    benchmark:
        "models/logs/{model}/quantize_projector.tsv"
    wildcard_constraints:
        model=plan.pattern_of_models(from_gguf=False),
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("copy"),
    params:
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} projector.quantize:run --log {log:q} --projector {input.projector:q} --base {input.base:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output.gguf:q}"
