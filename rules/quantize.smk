# Not a param: the bytes are the same either way, so a change makes nothing stale.
FAST = "true" if plan.config.fast_encoders else "false"


rule quantize:
    """Make one quantized file, with stock llama-quantize's bytes."""
    input:
        ancient(plan.quantizer_parts()),
        base=paths.BASE,
        origin=ancient(paths.BASE_MANIFEST),
        imatrix=plan.our_imatrix,
    output:
        gguf=paths.QUANT,
        manifest=paths.QUANT_MANIFEST,
    log:
        "models/logs/{model}/quantize-{quant}.log",
    benchmark:
        "models/logs/{model}/quantize-{quant}.tsv"
    wildcard_constraints:
        quant=plan.type_pattern,
    conda:
        CONDA
    threads: sizing.quantize_threads
    resources:
        **sizing.resources("quantize"),
        encoder_threads=sizing.encoder_threads,
    params:
        imatrix=plan.supplied_imatrix,
        variant=plan.variant,
        llama_cpp=plan.quantizing_llama_cpp,
    shell:
        "{JOB} quantize.quantize:run --log {log:q} --base {input.base:q} --quant {wildcards.quant}"
        " --variant {params.variant:q} --imatrix {input.imatrix:q} --supplied_imatrix={params.imatrix:q}"
        " --fast {FAST} --in_turn {sizing.in_turn} --llama_cpp {params.llama_cpp:q}"
        " --threads {resources.encoder_threads} --output {output.gguf:q}"
