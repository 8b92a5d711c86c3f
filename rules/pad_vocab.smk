rule pad_vocab:
    """Give each row of the embedding one token."""
    input:
        snapshot=paths.SNAPSHOT,
        adapter=plan.merged_adapter,
    output:
        vocab=paths.VOCAB,
        tokenizer=paths.TOKENIZER,
    log:
        "models/logs/{model}/pad_vocab.log",
    benchmark:
        "models/logs/{model}/pad_vocab.tsv"
    priority: 50
    localrule: True
    conda:
        CONDA
    threads: 1
    resources:
        mem_mb=1500,
    shell:
        "{JOB} pad_vocab:run --log {log:q} --snapshot {input.snapshot:q} --adapter {input.adapter:q}"
        " --vocab {output.vocab:q} --tokenizer {output.tokenizer:q}"
