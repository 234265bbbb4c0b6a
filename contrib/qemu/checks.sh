#!/usr/bin/env bash
# What `contrib/run qemu` checks by default. It prepares here, and runs itself again in the guest.
set -euo pipefail
prepared=$PWD/build/qemu
KERNEL_TESTS=(
    tests/mount/test_{coherence,followers,appends,guarded,contested_names,linux_calls}.py
    tests/spe/test_objects.py
)

# The guest has no network, so pip will find in a folder what it would have downloaded.
prepare() {
    mkdir -p "$prepared"
    contrib/checkout-as-tar >"$prepared/clone.tar"
    python - >"$prepared/requirements" <<'END'
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))
print(*project["build-system"]["requires"], *project["project"]["dependencies"], sep="\n")
END
    python -m pip wheel -q -c contrib/requirements.lock -r "$prepared/requirements" -w "$prepared/wheels"
}

# Every command of the README but the whole test suite. With `;` for `&&`, -e sees each failure.
readme_commands() {
    cat <<'END'
trap 'echo "\$ $BASH_COMMAND" >&2' DEBUG
END
    sed -n '/^```sh$/,/^```$/p' README.md | sed '/^```/d; \|^contrib/run test|d; s/ && /; /g'
}

follow_readme() {
    local home=/home/reader id=61234
    echo "reader:x:$id:$id::$home:/bin/bash" >>/etc/passwd
    echo "reader:x:$id:" >>/etc/group
    mkdir -p $home /tmp/home/sector-sphere
    tar -xf "$prepared/clone.tar" -C /tmp/home/sector-sphere
    cp -r "$prepared/wheels" /tmp/wheels
    readme_commands >/tmp/home/commands
    chown -R $id:$id /tmp/home /tmp/wheels
    chmod 700 /tmp/home
    mount --bind /tmp/home $home

    local python
    python=$(readlink -f .venv/bin/python) # the one that the wheels are for
    cd $home/sector-sphere
    setpriv --reuid $id --regid $id --clear-groups --reset-env \
        env LANG=C.UTF-8 "PYTHON=$python" PIP_NO_INDEX=1 PIP_FIND_LINKS=/tmp/wheels \
        bash -e -o pipefail ../commands 2>&1 | tee /tmp/transcript | sed -u '/^20.* install /d'

    echo "Looking for the demo's results, and each line that the README's job should print"
    grep -q '"records": 1000000' /tmp/transcript
    grep -qx identical /tmp/transcript
    cmp <(awk '/ install /' /var/log/dpkg.log) <(grep '^20.* install ' /tmp/transcript)
    [[ $(</proc/mounts) != *fuse.sector* ]]
}

case ${1-} in
'')
    prepare
    exec contrib/qemu/boot.sh "$0" guest
    ;;
guest)
    failed=()
    for check in tests readme; do
        echo "=== Linux $(uname -r): $check"
        "$0" $check || failed+=("$check")
    done
    echo "=== Failed: ${failed[*]:-nothing}"
    exit ${#failed[@]}
    ;;
tests) python -m pytest -v "${KERNEL_TESTS[@]}" ;;
readme) follow_readme ;;
esac
