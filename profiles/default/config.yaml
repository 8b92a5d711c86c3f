__use_yte__: true
__definitions__:
  - import os

# Every core, unless -j or --cores says otherwise. `cores: all` here would override -j.
jobs: ?os.cpu_count()
# ggufmake holds a lock of its own, which the kernel drops if the run is killed. The same command then finishes the work.
nolock: true
rerun-incomplete: true
# One broken model does not stop the others.
keep-going: true
scheduler: greedy
# A line for each step. --verbose gives Snakemake's own output.
logger: [ggufmake]
