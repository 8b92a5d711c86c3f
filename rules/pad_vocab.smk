rule pad_vocab:
    """Give each row of the embedding one token."""
    input:
        paths.SNAPSHOT,
    output:
        vocab=paths.VOCAB,
        tokenizer=paths.TOKENIZER,
    log:
        "models/logs/{model}/pad_vocab.log",
    benchmark:
        "models/logs/{model}/pad_vocab.tsv"
    priority: 50
    threads: 1
    resources:
        mem_mb=1500,
    params:
        fingerprint=plan.fingerprint("pad_vocab"),
    shell:
        "{JOB} pad_vocab:run --log {log:q} --snapshot {input:q} --vocab {output.vocab:q}"
        " --tokenizer {output.tokenizer:q}"
