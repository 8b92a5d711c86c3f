from ggufmake.driver.measuring import WHOLE_MACHINE, Measuring

measuring = Measuring(plan.config)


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
        "{JOB} download:text --log {log:q} --location={params.location:q} --output {output:q}"


rule corpus:
    """Have the model write its calibration text, or take it from the user's."""
    input:
        llama_cpp_parts("library", "template"),
        measuring.downloaded_text,
        base=paths.BASE,
        manifest=ancient(paths.BASE_MANIFEST),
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
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} imatrix.corpus:run --log {log:q} --base {input.base:q} --location={params.location:q}"
        " --tokens {params.tokens} --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output:q}"


rule imatrix:
    """Measure which weights matter."""
    input:
        llama_cpp_parts("library", "quantize", "imatrix"),
        base=paths.BASE,
        manifest=ancient(paths.BASE_MANIFEST),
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
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} imatrix.imatrix:run --log {log:q} --base {input.base:q} --corpus {input.corpus:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output.imatrix:q} --record {output.record:q}"


rule inspect_imatrix:
    """Check a ready-made importance matrix against the model, and list what it misses."""
    input:
        llama_cpp_parts("library", "quantize"),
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
        llama_cpp=plan.llama_cpp,
        imatrix=plan.supplied_imatrix,
    shell:
        "{JOB} imatrix.imatrix:inspect --log {log:q} --base {input.base:q} --imatrix={params.imatrix:q}"
        " --llama_cpp {params.llama_cpp:q} --record {output:q}"
