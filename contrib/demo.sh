#!/usr/bin/env bash
# A tour of a temporary cluster. `contrib/run demo` runs it with the programs on PATH.
set -euo pipefail

home=$(mktemp -d -t sector-demo-XXXXXX)
chmod 755 "$home"
mount=$home/sector
export SECTOR_CONFIG=$home/cluster/client.toml
bold='' faint='' plain='' pause=0
if [[ -t 1 ]]; then
    bold=$'\e[1m' faint=$'\e[36m' plain=$'\e[0m' pause=1
fi

clean_up() {
    trap '' INT TERM HUP PIPE
    cd /
    [[ ! -e $home/cluster/cluster.toml ]] || sector down --dir "$home/cluster" >/dev/null 2>&1 || true
    fusermount3 -uz "$mount" 2>/dev/null || true
    rm -rf --one-file-system "$home"
    printf '\nThe cluster is stopped, and its files are removed.\n'
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP PIPE

step() {
    sleep "$pause"
    printf '\n%s%s%s\n' "$bold" "$1" "$plain"
}

# A reader such as `head` may stop early, so only the last status of a pipeline counts.
show() {
    printf '%s$ %s%s\n' "$faint" "$1" "$plain"
    bash -c "$1"
}

# Drops the spec on standard input into the spool, and waits for the job.
submit() {
    printf '%s$ cat > .jobs/%s.toml%s\n' "$faint" "$1" "$plain"
    tee ".jobs/$1.toml" | sed 's/^./    &/'
    show "sphere wait .jobs/$1.toml"
}

attribute() {
    printf '%s$ getfattr --only-values -n %s %s%s\n' "$faint" "$1" "$2" "$plain"
    python -c 'import os, sys; print(os.getxattr(sys.argv[2], sys.argv[1]).decode().strip())' "$@"
}

step "1. Start a cluster on this machine: four slaves at two sites"
show "sector up --dir $home/cluster --mount $mount --slaves 4 --sites 2 --detach >/dev/null"
cd "$mount"

step "2. It is a file system: copy Python's standard library in"
library=$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
show "mkdir python && (cd $library && find . \\( -name '*-packages' -o -name test \\) -prune \\
    -o -type f -name '*.py' -print | tar -cT -) | tar -xC python --no-same-owner"
show "find python -type f | wc -l; du -sh python"

step "3. A job is a file in .jobs. This one counts words with two ordinary commands"
submit words <<'END'
input  = "python/*.py"
output = "words.txt"
merge  = true

[[stage]]
command = "tr -cs A-Za-z_ '\\n' | awk 'NF {n[$1]++} END {for (w in n) print w \"\\t\" n[w]}'"
buckets = 4

[[stage]]
command = "awk '{n[$1] += $2} END {for (w in n) print n[w], w}'"
END
show "sort -rn words.txt | head -5"

step "4. TeraSort: generate a million records, sort them, and check the result"
submit generate <<'END'
app    = "teragen"
output = "unsorted"
params = {records = 1_000_000, ascii = true}
END
submit sort <<'END'
app    = "terasort"
input  = "unsorted"
output = "sorted"
END
submit validate <<'END'
app    = "teravalidate"
input  = "sorted"
output = "report.json"
params = {original = "unsorted"}
END
show "head -3 sorted/part-00000 | cut -c -60; cat report.json"

step "5. A standing job keeps its output current, and runs only what is new"
submit lines <<'END'
input   = "python/json/*.py"
output  = "lines.txt"
command = 'echo $(wc -l) $SPHERE_NAME'
merge   = true
watch   = true
END
show "cp python/this.py python/json/ && sphere wait .jobs/lines.toml && cat lines.txt"

step "6. Every file has copies on several slaves, which ls and extended attributes show"
show "ls .replicas/python/os.py/"
attribute user.sector.info python/os.py

step "7. Kill a slave that holds os.py. The other copies serve it"
slave=$(ls .replicas/python/os.py/)
slave=${slave%%$'\n'*}
show "kill -9 \$(cat ../cluster/run/$slave.pid)"
show "dd if=python/os.py iflag=nocache count=0 status=none  # drop the kernel's cached copy"
show "cmp python/os.py $library/os.py && echo identical"
show "sector status | sed '/^FROM/,/^\$/d'"

step "For a cluster that stays: source .venv/bin/activate && sector up"
