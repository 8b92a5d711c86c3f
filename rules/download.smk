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
        source=plan.setting("source"),
        revision=plan.setting("revision"),
    shell:
        "{JOB} download:resolve --log {log:q} --source={params.source:q} --revision={params.revision:q}"
        " --output {output:q}"


rule download:
    """Fetch the files that a conversion needs, or take stock of a folder."""
    input:
        llama_cpp=paths.LLAMA_CPP.format(part="source"),
        revision=plan.revision,
    output:
        snapshot=paths.SNAPSHOT,
        weights=touch(paths.WEIGHTS),
    log:
        "models/logs/{model}/download.log",
    benchmark:
        "models/logs/{model}/download.tsv"
    priority: 50
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        **sizing.resources("download"),
    params:
        source=plan.setting("source"),
        fingerprint=plan.fingerprint("download"),
    shell:
        "{JOB} download:run --log {log:q} --source={params.source:q} --revision {input.revision:q}"
        " --output {output.snapshot:q}"
