# ggufmake --workflow-profile slurm. Add your site's options on the command line, such as
# --default-resources slurm_partition=cpu slurm_account=lab.
executor: slurm
jobs: 100
# Downloads, compiling and the small steps run on the node where you start the command, on this many cores.
local-cores: 2
# Lower this if your nodes have fewer cores.
max-threads: 16
# Each attempt has twice the memory and time of the one before.
retries: 2
# squeue works without an accounting database.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5
latency-wait: 60

nolock: true
rerun-incomplete: true
keep-going: true
scheduler: greedy
logger: [ggufmake]
