#!/usr/bin/env bash
# Start a real one-node Slurm on loopback, run a command against it, and stop it again:
#
#   scripts/slurm_one_node.sh rslr reproduce table7 --slurm --workers 2
#
# It needs Debian's slurmctld, slurmd and slurm-client. It has no authentication, so any
# user of this machine could run jobs as you while it is up: it is for trying things out.
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "Usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi
PATH="$PATH:/usr/sbin"
for program in slurmctld slurmd sbatch; do
    if ! command -v "$program" > /dev/null; then
        echo "$program is missing. Install slurmctld, slurmd and slurm-client." >&2
        exit 2
    fi
done

state=$(mktemp -d)
export SLURM_CONF="$state/slurm.conf"
daemons=()

stop() {
    if [ ${#daemons[@]} -gt 0 ]; then
        # Jobs would outlive the daemons.
        timeout 10 scancel --user="$(id -un)" --full --signal=KILL 2> /dev/null || true
        kill "${daemons[@]}" 2> /dev/null || true
        wait
    fi
    rm -rf "$state"
}
trap stop EXIT

read -r controller_port node_port < <(python3 -c '
import socket
servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(server.getsockname()[1] for server in servers))')

mkdir "$state/controller" "$state/node"
cat > "$SLURM_CONF" << CONF
ClusterName=rslr
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(getconf _NPROCESSORS_ONLN)
PartitionName=local Nodes=localhost Default=YES State=UP
CONF

slurmctld -D > "$state/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N localhost > "$state/slurmd.log" 2>&1 &
daemons+=($!)

deadline=$((SECONDS + 60))
until [ "$(sinfo --noheader --format=%T 2> /dev/null)" = idle ]; do
    if [ $SECONDS -ge $deadline ] || [ "$(jobs -rp | wc -l)" -lt 2 ]; then
        echo "Slurm did not start:" >&2
        tail -n 20 "$state"/*.log >&2
        exit 1
    fi
    sleep 0.5
done

"$@"
