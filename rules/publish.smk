from ggufmake.run.publishing import Publishing

publishing = Publishing(plan.config)
STAGED_FOLDER = paths.checked("{model}.publish")


rule assemble_publish_folder:
    """Gather a model's files, split if they are large, with their manifests, checksums, Modelfile and model card."""
    input:
        [paths.LLAMA_CPP.format(part=part) for part in ("library", "template", "split")],
        [plan.each_quant(pattern) for pattern in (paths.QUANT, paths.QUANT_MANIFEST, paths.STATS, paths.SMOKE)],
        plan.lora,
    output:
        temp(STAGED_FOLDER + "/SHA256SUMS"),
    log:
        "models/logs/{model}/publish.log",
    benchmark:
        "models/logs/{model}/publish.tsv"
    conda:
        CONDA
    threads: 1
    resources:
        **sizing.resources("copy"),
    params:
        settings=publishing.settings,
        llama_cpp=lambda _: plan.llama_cpp,
        fingerprint=plan.fingerprint("publish", after="smoke"),
    shell:
        "{JOB} publish:run --log {log:q} --name {wildcards.model:q} --settings {params.settings:q}"
        " --llama_cpp {params.llama_cpp:q} --output {output:q}"


rule name_published:
    """The old folder stays whole until the new one is, and nothing of it is left over."""
    input:
        STAGED_FOLDER + "/SHA256SUMS",
    output:
        paths.PUBLISH_CHECKSUMS,
    priority: 100
    localrule: True
    threads: 0
    params:
        staged=STAGED_FOLDER,
        folder=paths.PUBLISH,
        settings=publishing.settings,
        fingerprint=plan.fingerprint("publish", after="smoke"),
    shell:
        "rm -rf {params.staged:q}.old && mv {params.folder:q} {params.staged:q}.old"
        " && mv {params.staged:q} {params.folder:q} && rm -rf {params.staged:q}.old"
