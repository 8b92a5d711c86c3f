# These jobs free and allocate large arrays without pause, and memory that goes back to the system is slow to get again.
KEEP_MEMORY = "GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=2000000000:glibc.malloc.hugetlb=1"


rule recipe_options:
    """List what a recipe allows. One that cannot be met is refused here, before any costly step."""
    input:
        llama_cpp_parts("library", "quantize"),
        base=paths.BASE,
    output:
        paths.RECIPE_OPTIONS,
    log:
        "models/logs/{model}/options-{quant}.log",
    benchmark:
        "models/logs/{model}/options-{quant}.tsv"
    priority: 50
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        **sizing.resources("bookkeeping"),
    params:
        recipe=plan.recipe,
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} recipe.options:run --log {log:q} --base {input.base:q} --name {wildcards.quant}"
        " --recipe {params.recipe:q} --llama_cpp {params.llama_cpp:q} --output {output:q}"


rule sensitivity:
    """Measure what each type of each tensor costs, once for all recipes of a model."""
    input:
        llama_cpp_parts("library", "quantize"),
        snapshot=ancient(paths.SNAPSHOT),
        adapter=ancient(plan.merged_adapter),
        base=paths.BASE,
        manifest=ancient(paths.BASE_MANIFEST),
        corpus=paths.CORPUS,
    output:
        paths.SENSITIVITY,
    log:
        "models/logs/{model}/sensitivity.log",
    benchmark:
        "models/logs/{model}/sensitivity.tsv"
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("tune"),
    params:
        llama_cpp=plan.llama_cpp,
    shell:
        "{KEEP_MEMORY} {JOB} recipe.sensitivity:run --log {log:q} --snapshot {input.snapshot:q}"
        " --adapter {input.adapter:q} --base {input.base:q} --corpus {input.corpus:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads} --output {output:q}"


rule tune:
    """Make a recipe's file: choose each tensor's type, and round with error compensation."""
    input:
        llama_cpp_parts("library", "quantize"),
        snapshot=ancient(paths.SNAPSHOT),
        adapter=ancient(plan.merged_adapter),
        base=paths.BASE,
        origin=ancient(paths.BASE_MANIFEST),
        corpus=paths.CORPUS,
        sensitivity=paths.SENSITIVITY,
        options=paths.RECIPE_OPTIONS,
    output:
        gguf=paths.QUANT,
        manifest=paths.QUANT_MANIFEST,
    log:
        "models/logs/{model}/tune-{quant}.log",
    benchmark:
        "models/logs/{model}/tune-{quant}.tsv"
    wildcard_constraints:
        quant=plan.recipe_pattern,
    conda:
        CONDA
    threads: sizing.threads
    resources:
        **sizing.resources("tune"),
    params:
        recipe=plan.recipe,
        llama_cpp=plan.llama_cpp,
    shell:
        "{KEEP_MEMORY} {JOB} recipe.tune:run --log {log:q} --snapshot {input.snapshot:q} --adapter {input.adapter:q}"
        " --base {input.base:q} --corpus {input.corpus:q} --sensitivity {input.sensitivity:q}"
        " --options {input.options:q} --name {wildcards.quant} --recipe {params.recipe:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads}"
        " --output {output.gguf:q}"
