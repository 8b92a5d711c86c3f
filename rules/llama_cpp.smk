def llama_cpp_parts(*parts):
    """llama.cpp lives in the per-user cache, and these receipts stand for it. A rule's params say which one it is."""
    return ancient(expand(paths.LLAMA_CPP, part=parts))


rule fetch_llama_cpp:
    """Have the source ready in the cache."""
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
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} llama_cpp:fetch_source --log {log:q} --llama_cpp {params.llama_cpp:q} --output {output:q}"


rule build_llama_cpp:
    """Build one part with cmake."""
    input:
        llama_cpp_parts("source"),
    output:
        paths.LLAMA_CPP,
    log:
        "models/logs/llama.cpp/build-{part}.log",
    benchmark:
        "models/logs/llama.cpp/build-{part}.tsv"
    wildcard_constraints:
        part="library|template|quantize|imatrix|bench|split|server|multimodal",
    localrule: True
    conda:
        CONDA
    threads: sizing.local_threads
    resources:
        mem_mb=4000,
    params:
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} llama_cpp:build_part --log {log:q} --part {wildcards.part} --output {output:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads}"


rule test_llama_cpp:
    """Run llama.cpp's own quantization tests on the build."""
    input:
        llama_cpp_parts("source"),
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
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} llama_cpp:run_tests --log {log:q} --output {output:q}"
        " --llama_cpp {params.llama_cpp:q} --threads {threads}"
