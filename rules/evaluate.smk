from ggufmake.driver.sizing import DOWNLOADS_AT_ONCE


wildcard_constraints:
    text=measuring.text_pattern,


rule passages:
    """Fix the tokens on which every file is judged: the model's own writing, or the start of the user's text."""
    input:
        llama_cpp_parts("library", "template"),
        measuring.downloaded_text,
        base=paths.BASE,
        manifest=ancient(paths.BASE_MANIFEST),
    output:
        paths.PASSAGES,
    log:
        "models/logs/{model}/passages-{text}.log",
    benchmark:
        "models/logs/{model}/passages-{text}.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("run at length"),
    params:
        location=measuring.evaluation_text,
        effort=plan.config.evaluation.effort,
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} evaluate.passages:run --log {log:q} --base {input.base:q} --location={params.location:q}"
        " --effort {params.effort} --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output:q}"


rule reference:
    """Run the unquantized model over one text, once for all types."""
    input:
        llama_cpp_parts("library"),
        base=paths.BASE,
        manifest=ancient(paths.BASE_MANIFEST),
        passages=paths.PASSAGES,
    output:
        paths.REFERENCE,
    log:
        "models/logs/{model}/reference-{text}.log",
    benchmark:
        "models/logs/{model}/reference-{text}.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("run at length"),
    params:
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} evaluate.reference:run --log {log:q} --base {input.base:q} --passages {input.passages:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output:q}"


rule score:
    """Compare one file's predictions on one text with the reference."""
    input:
        llama_cpp_parts("library"),
        gguf=paths.QUANT,
        manifest=ancient(paths.QUANT_MANIFEST),
        passages=paths.PASSAGES,
        reference=paths.REFERENCE,
    output:
        paths.SCORE,
    log:
        "models/logs/{model}/score-{quant}-{text}.log",
    benchmark:
        "models/logs/{model}/score-{quant}-{text}.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("run at length"),
    params:
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} evaluate.score:run --log {log:q} --gguf {input.gguf:q} --passages {input.passages:q}"
        " --reference {input.reference:q} --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output:q}"


rule evaluate:
    """Gather one file's scores on all the texts."""
    input:
        gguf=paths.QUANT,
        manifest=ancient(paths.QUANT_MANIFEST),
        scores=expand(paths.SCORE, text=measuring.text_folders, allow_missing=True),
    output:
        paths.EVALUATION,
    log:
        "models/logs/{model}/evaluate-{quant}.log",
    benchmark:
        "models/logs/{model}/evaluate-{quant}.tsv"
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        mem_mb=200,
    params:
        names=measuring.text_names,
    shell:
        "{JOB} evaluate.score:gather --log {log:q} --gguf {input.gguf:q} --names {params.names:q}"
        " --scores {input.scores:q} --output {output:q}"


rule speed:
    """Time one file with llama-bench. It takes every core, so that no other job runs beside it."""
    input:
        llama_cpp_parts("bench"),
        gguf=paths.QUANT,
        manifest=ancient(paths.QUANT_MANIFEST),
    output:
        paths.SPEED,
    log:
        "models/logs/{model}/speed-{quant}.log",
    benchmark:
        "models/logs/{model}/speed-{quant}.tsv"
    conda:
        CONDA
    threads: WHOLE_MACHINE
    resources:
        **sizing.resources("run briefly"),
        downloads=DOWNLOADS_AT_ONCE,
    params:
        repetitions=measuring.repetitions,
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} evaluate.cost:speed --log {log:q} --gguf {input.gguf:q} --repetitions {params.repetitions}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output:q}"


rule memory:
    """Work out what a context needs beside the weights."""
    input:
        llama_cpp_parts("library"),
        base=paths.BASE,
    output:
        paths.MEMORY,
    log:
        "models/logs/{model}/memory.log",
    benchmark:
        "models/logs/{model}/memory.tsv"
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        **sizing.resources("bookkeeping"),
    params:
        context=plan.config.evaluation.context,
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} evaluate.cost:overhead --log {log:q} --base {input.base:q} --context {params.context}"
        " --llama_cpp {params.llama_cpp:q} --output {output:q}"
