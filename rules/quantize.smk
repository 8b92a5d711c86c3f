# Not a param: the bytes are the same either way, so a change makes nothing stale.
FAST = "true" if plan.config.fast_encoders else "false"


rule quantize:
    """Make one quantized file, with stock llama-quantize's bytes."""
    input:
        plan.quantizer_parts(),
        base=paths.BASE,
        manifest=paths.BASE_MANIFEST,
        imatrix=plan.our_imatrix,
    output:
        gguf=temp(paths.checked(paths.QUANT)),
        manifest=temp(paths.checked(paths.QUANT_MANIFEST)),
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
        imatrix=plan.imatrix,
        llama_cpp=lambda _: plan.quantizing_llama_cpp,
        fingerprint=plan.fingerprint("quantize"),
    shell:
        "{JOB} quantize:run --log {log:q} --base {input.base:q} --quant {wildcards.quant} --imatrix {params.imatrix:q}"
        " --fast {FAST} --in_turn {sizing.in_turn} --llama_cpp {params.llama_cpp:q}"
        " --threads {resources.encoder_threads} --output {output.gguf:q}"


rule name_quantized:
    """Like name_unquantized, this keeps the last good file through a rebuild that fails."""
    input:
        gguf=paths.checked(paths.QUANT),
        manifest=paths.checked(paths.QUANT_MANIFEST),
    output:
        gguf=paths.QUANT,
        manifest=paths.QUANT_MANIFEST,
    priority: 100
    localrule: True
    threads: 0
    params:
        fingerprint=plan.fingerprint("quantize"),
    shell:
        "mv {input.gguf:q} {output.gguf:q} && mv {input.manifest:q} {output.manifest:q}"
