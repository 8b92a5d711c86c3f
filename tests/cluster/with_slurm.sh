#!/usr/bin/env bash
# Runs a command beside a real one-node Slurm. It needs root, and Debian's slurm-wlm, munge and iproute2.
# All of it lives in namespaces of its own, so it cannot meet a real cluster, and it ends with the command.
set -euo pipefail

if [[ ${1-} != --inside ]]; then
  for program in slurmctld slurmd munged ip unshare; do
    command -v $program >/dev/null || { echo "$program is missing: apt install slurm-wlm munge iproute2"; exit 1; }
  done
  state=$(mktemp -d)
  trap 'rm -rf "$state"' EXIT
  unshare --net --mount --pid --fork --kill-child --mount-proc "$0" --inside "$state" "$@"
  exit
fi

state=$2
shift 2
chmod 755 "$state"
mkdir "$state"/{etc,run,controller,node}
ip link set lo up
# Slurm looks up only addresses of a family that some interface has, and 127.0.0.1 does not count.
ip address add 127.0.0.2/8 dev lo
mount --bind "$state/etc" /etc/slurm

mungekey --create --keyfile "$state/munge.key"
munged --force --key-file "$state/munge.key" --socket "$state/run/munge" --pid-file "$state/run/munged.pid" \
  --log-file "$state/munged.log" --seed-file "$state/munged.seed"

# The node plays one that is offline: its jobs cannot find the Hub that the tests start.
printf '#!/bin/sh\necho unset HF_ENDPOINT\n' >"$state/prolog"
chmod +x "$state/prolog"

cat >/etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/run/munge
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/run/slurmctld.pid
SlurmdPidFile=$state/run/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog=$state/prolog
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0
# With no cgroups, Slurm enforces a job's memory by looking every second.
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
MinJobAge=3600
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 TmpDisk=100000
PartitionName=cpu Nodes=ALL Default=YES State=UP
END
slurmctld
slurmd
for _ in {1..30}; do
  [[ $(sinfo --noheader --format %T 2>/dev/null) == idle ]] && { "$@"; exit; }
  sleep 1
done
tail "$state"/*.log
exit 1
