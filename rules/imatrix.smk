from ggufmake.run.measuring import WHOLE_MACHINE, Measuring

measuring = Measuring(plan)


rule download_text:
    """Fetch a Hub dataset's file, to calibrate or evaluate on."""
    output:
        paths.TEXT,
    log:
        "models/logs/texts/{digest}.log",
    benchmark:
        "models/logs/texts/{digest}.tsv"
    priority: 50
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        mem_mb=500,
    params:
        location=measuring.hub_text,
    shell:
        "{JOB} texts:download --log {log:q} --location={params.location:q} --output {output:q}"


rule corpus:
    """Have the model write its calibration text, or take it from the user's."""
    input:
        paths.LLAMA_CPP.format(part="library"),
        paths.LLAMA_CPP.format(part="template"),
        measuring.downloaded_text,
        base=paths.BASE,
        manifest=paths.BASE_MANIFEST,
    output:
        paths.CORPUS,
    log:
        "models/logs/{model}/corpus.log",
    benchmark:
        "models/logs/{model}/corpus.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("run at length"),
    params:
        location=measuring.calibration_text,
        tokens=plan.setting("calibration_tokens"),
        llama_cpp=lambda _: plan.llama_cpp,
        fingerprint=plan.fingerprint("corpus"),
    shell:
        "{JOB} corpus:run --log {log:q} --base {input.base:q} --location={params.location:q} --tokens {params.tokens}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output:q}"


rule imatrix:
    """Measure which weights matter, with llama-imatrix."""
    input:
        expand(paths.LLAMA_CPP, part=["library", "quantize", "imatrix"]),
        base=paths.BASE,
        manifest=paths.BASE_MANIFEST,
        corpus=paths.CORPUS,
    output:
        imatrix=paths.IMATRIX,
        record=paths.IMATRIX_RECORD,
    log:
        "models/logs/{model}/imatrix.log",
    benchmark:
        "models/logs/{model}/imatrix.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("run at length"),
    params:
        llama_cpp=lambda _: plan.llama_cpp,
        fingerprint=plan.fingerprint("imatrix"),
    shell:
        "{JOB} imatrix:run --log {log:q} --base {input.base:q} --corpus {input.corpus:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output.imatrix:q} --record {output.record:q}"


rule inspect_imatrix:
    """Check a ready-made importance matrix against the model, and list what it misses."""
    input:
        expand(paths.LLAMA_CPP, part=["library", "quantize"]),
        base=paths.BASE,
    output:
        paths.SUPPLIED_IMATRIX_RECORD,
    log:
        "models/logs/{model}/inspect_imatrix.log",
    benchmark:
        "models/logs/{model}/inspect_imatrix.tsv"
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        **sizing.resources("bookkeeping"),
    params:
        llama_cpp=lambda _: plan.llama_cpp,
        fingerprint=plan.fingerprint("imatrix"),
        imatrix=plan.imatrix,
        supplied=plan.fingerprint("quantize"),
    shell:
        "{JOB} imatrix:inspect --log {log:q} --base {input.base:q} --imatrix={params.imatrix:q}"
        " --llama_cpp {params.llama_cpp:q} --record {output:q}"
