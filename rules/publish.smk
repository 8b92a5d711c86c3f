from ggufmake.driver.publishing import Publishing

publishing = Publishing(plan.config, workflow.dag_settings.targets if workflow.dag_settings else ())


rule publish:
    """Gather a model's files, split if they are large, with their manifests, checksums, Modelfile and model card."""
    input:
        llama_cpp_parts("library", "template", "split"),
        [plan.each_quant(pattern) for pattern in (paths.QUANT, paths.QUANT_MANIFEST, paths.STATS, paths.SMOKE)],
        base=publishing.unquantized,
        lora=plan.lora,
        projector=plan.projector,
        report=publishing.report,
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
        usual_bits=publishing.usual_bits,
        imatrix=plan.supplied_imatrix,
        split_size=int(plan.config.split_size),
        context=plan.config.evaluation.context,
        repository=publishing.repository,
        card_text=publishing.card_text,
        evaluations=publishing.evaluations,
        card=publishing.edited("README.md"),
        modelfile=publishing.edited("Modelfile"),
        llama_cpp=plan.llama_cpp,
    shell:
        "{JOB} publish.assemble:run --log {log:q} --name {wildcards.model:q} --quants {params.quants:q}"
        " --usual_bits {params.usual_bits:q} --base_files {input.base:q} --report_files {input.report:q}"
        " --context {params.context} --repository={params.repository:q} --card_text={params.card_text:q}"
        " --lora_files {input.lora:q} --calibration_files {input.calibration:q} --imatrix={params.imatrix:q}"
        " --split_size {params.split_size} --own_card={params.card:q} --own_modelfile={params.modelfile:q}"
        " --projector_files {input.projector:q} --llama_cpp {params.llama_cpp:q} --output {output:q}"
