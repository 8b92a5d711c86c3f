from ggufmake.driver.publishing import Publishing

publishing = Publishing(plan.config)


rule publish:
    """Gather a model's files, split if they are large, with their manifests, checksums, Modelfile and model card."""
    input:
        llama_cpp_parts("library", "template", "split"),
        [plan.each_quant(pattern) for pattern in (paths.QUANT, paths.QUANT_MANIFEST, paths.STATS, paths.SMOKE)],
        lora=plan.lora,
        calibration=publishing.calibration,
    output:
        paths.PUBLISH_CHECKSUMS,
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
        quants=publishing.quants,
        imatrix=plan.supplied_imatrix,
        split_size=int(plan.config.split_size),
        evaluations=publishing.evaluations,
        card=publishing.edited("README.md"),
        modelfile=publishing.edited("Modelfile"),
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} publish.assemble:run --log {log:q} --name {wildcards.model:q} --quants {params.quants:q}"
        " --lora_files {input.lora:q} --calibration_files {input.calibration:q} --imatrix={params.imatrix:q}"
        " --split_size {params.split_size} --own_card={params.card:q} --own_modelfile={params.modelfile:q}"
        " --llama_cpp {params.llama_cpp:q} --output {output:q}"
