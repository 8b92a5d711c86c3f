"""What the Snakemake process itself does around the jobs. Keep heavy imports out: every run loads this."""
