rule resolve_revision:
    """Record the commit that the revision names. Only a change to the config, or `ggufmake refresh`, moves it."""
    output:
        paths.REVISION,
    log:
        "models/logs/{model}/resolve.log",
    benchmark:
        "models/logs/{model}/resolve.tsv"
    priority: 50
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        mem_mb=500,
    params:
        source=plan.model_source.location,
        revision=plan.model_source.revision,
        commit=plan.model_source.lost_commit,
    shell:
        "{JOB} download:resolve --log {log:q} --source={params.source:q} --revision={params.revision:q}"
        " --commit={params.commit:q} --output {output:q}"


rule download:
    """Fetch the files that a conversion needs, or take stock of a folder."""
    input:
        llama_cpp_parts("source"),
        revision=plan.model_source.commit_file,
    output:
        paths.SNAPSHOT,
    log:
        "models/logs/{model}/download.log",
    benchmark:
        "models/logs/{model}/download.tsv"
    priority: 50
    localrule: True
    conda:
        CONDA
    threads: 0  # it waits on the network, so llama.cpp may compile meanwhile
    resources:
        **sizing.resources("download"),
    params:
        source=plan.model_source.location,
        reference=plan.reference,
        text_only=plan.text_only,
        llama_cpp=plan.llama_cpp_as_means,
    shell:
        "{JOB} download:run --log {log:q} --source={params.source:q} --revision {input.revision:q}"
        " --reference {params.reference:q} --text_only {params.text_only} --llama_cpp {params.llama_cpp:q}"
        " --output {output:q}"
