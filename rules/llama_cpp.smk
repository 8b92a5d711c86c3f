# llama.cpp lives in the per-user cache, and these rules leave only a receipt in the work folder. Never take a receipt
# as ancient(): when its rule reruns, Snakemake then skips every job after it, stale or not.


rule fetch_llama_cpp:
    """Fetch the pinned source."""
    output:
        paths.LLAMA_CPP.format(part="source"),
    log:
        "models/logs/llama.cpp/fetch.log",
    benchmark:
        "models/logs/llama.cpp/fetch.tsv"
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        mem_mb=500,
    params:
        fingerprint=plan.fingerprint("llama.fetch"),
    shell:
        "{JOB} llama.fetch:run --log {log:q} --output {output:q}"


rule build_llama_cpp:
    """Build one part with cmake."""
    input:
        paths.LLAMA_CPP.format(part="source"),
    output:
        paths.LLAMA_CPP,
    log:
        "models/logs/llama.cpp/build-{part}.log",
    benchmark:
        "models/logs/llama.cpp/build-{part}.tsv"
    wildcard_constraints:
        part="library|template|quantize|imatrix|bench|split|server",
    localrule: True
    conda:
        CONDA
    threads: sizing.local_threads
    resources:
        mem_mb=4000,
    params:
        llama_cpp=lambda _: plan.llama_cpp,
        fingerprint=plan.fingerprint("llama.build"),
    shell:
        "{JOB} llama.build:run --log {log:q} --part {wildcards.part} --output {output:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads}"


rule test_llama_cpp:
    """Run llama.cpp's own quantization tests on the build."""
    input:
        paths.LLAMA_CPP.format(part="source"),
    output:
        paths.LLAMA_CPP_TESTS,
    log:
        "models/logs/llama.cpp/tests.log",
    benchmark:
        "models/logs/llama.cpp/tests.tsv"
    localrule: True
    conda:
        CONDA
    threads: sizing.local_threads
    resources:
        mem_mb=4000,
    params:
        llama_cpp=lambda _: plan.llama_cpp,
        fingerprint=plan.fingerprint("llama.build"),
    shell:
        "{JOB} llama.build:run_tests --log {log:q} --output {output:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads}"
