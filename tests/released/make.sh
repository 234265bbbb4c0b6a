#!/usr/bin/env bash
# Usage, as root and with a release's programs first on PATH: make.sh VERSION.tar.xz
# Packs the folder of a small cluster that lost its power while it was in use.
set -euo pipefail
archive=$(realpath "$1")
home=/var/tmp/sector-release
mkdir "$home" && cd "$home"
trap 'umount -l mount; rm -rf --one-file-system "$home"' EXIT
export SECTOR_CONFIG=$home/cluster/client.toml
pid() { cut -d' ' -f1 "cluster/run/$1.pid"; }
sector up --dir cluster --mount mount --detach >/dev/null

mkdir -p mount/{tree/deep,one-copy,input,lib}
(
    cd mount/tree
    seq 10 >small
    yes large | head -c 600k >large || true
    ln small deep/link
    ln -s ../large deep/symlink
    mkfifo fifo
    echo raw >$'\xff name'
    printf end | dd of=sparse bs=1 seek=$((1 << 33)) status=none
    cp large clone
    printf changed | dd of=clone bs=1 seek=6 conv=notrunc status=none
    setfattr -n user.note -v kept small
    chown 2001:2002 small
    chmod 2750 deep
    touch -d @1500000000.123456789 small
    echo gone >removed && rm removed
    echo mine >../.trash && echo mine >.snapshots
)
setfattr -n user.sector.replication -v 1 mount/one-copy
seq 5 >mount/one-copy/file
seq 100 >mount/indexed && sphere index --records lines mount/indexed
echo password-1234 | sector user add ana --uid 2001 --write /home/ana --read /tree >/dev/null
sector token host laptop | sector join --config-dir laptop/etc --data-dir laptop/var >/dev/null
sector cert revoke laptop

# The last segment of each job waits until a time that has passed when the archive is opened.
for name in a b c; do echo "$name" >"mount/input/$name"; done
later=$(($(date +%s) + 30))
cat >mount/.jobs/half-run.toml <<END
input = "input"
output = "half-run"
merge = true
speculate = false
[[stage]]
command = "tr a-z A-Z"
[[stage]]
command = 'read x; while [ \$x = C ] && [ \$(date +%s) -lt $later ]; do sleep 1; done; echo \$x \$(date +%s)'
END
cat >mount/lib/driver.py <<END
def main(job):
    stamped = job.command("read x; echo \$x \$(date +%s)", job.input)
    job.publish(job.command("while [ \$(date +%s) -lt $later ]; do sleep 1; done; cat", stamped), merge=True)
END
sleep 5
printf '%s\n' 'input = "input"' 'output = "driven"' 'app = "lib/driver.py:main"' >mount/.jobs/driven.toml
sleep 5
kill -STOP "$(pid sphered)"
printf '%s\n' 'input = "indexed"' 'output = "queued"' 'command = "wc -l"' 'merge = true' >mount/.jobs/queued.toml

python3 -c "
import fcntl, os, time
file = os.open('mount/tree/small', os.O_RDWR)
fcntl.lockf(file, fcntl.LOCK_EX, 1, 2)
fcntl.flock(file, fcntl.LOCK_SH)
os.open('mount/orphan', os.O_CREAT | os.O_RDWR)
os.unlink('mount/orphan')
time.sleep(60)" &
holder=$!
sleep 3 # for the backup
tail -n 30 mount/.jobs/*.status >&2
# shellcheck disable=SC2046
kill -KILL $(cut -d' ' -f1 cluster/run/*.pid) "$holder"
sleep 1
date +%s >cluster/stopped-at
tar --create --xz --numeric-owner --exclude='cluster/log/*' --exclude='cluster/run/*' \
    --exclude='cluster/spe-*' --file "$archive" cluster
