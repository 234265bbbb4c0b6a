# What bash reads before a job's command. shell.py states the rules, and sets the variables.
unset BASH_ENV
export -n __sphere_folder __sphere_ok __sphere_memory __sphere_has_calls
[[ -z $__sphere_memory ]] || ulimit -d "$__sphere_memory"
__sphere_stepping= __sphere_jobs=()

# Arguments: the status, the line, and the status of each program in the pipeline.
# It goes to a file, since bash drops the status of `echo $(...)`, `<(...)` and `... &`.
__sphere_fail() {
    local IFS=' '
    echo "$*" >> "$__sphere_folder/failed"
    builtin exit "$1"
}

# Sets __sphere_worst to the pipeline's rightmost status that is not among those in $1.
__sphere_judge() {
    local passing=" 0 $1 " each
    shift
    __sphere_worst=0
    for each; do [[ $passing == *" $each "* ]] || __sphere_worst=$each; done
}

# Whether a pipeline's last program had cause to end by SIGPIPE: its own reader has left, or it is
# a function or a subshell that passes on the status of a pipeline inside it.
__sphere_has_cause() {
    [[ -s $__sphere_folder/sigpipe ]] || { [[ -p /dev/stdout ]] && read -t 0 <&1; }
}

# In `$(grep -c ...)` and its like, 1 is an answer. So it is for the assignment that passes it on.
# And `((n++))` gives 1 whenever n was 0.
# Arguments: the command and its depth in subshells. This runs in one, to spare BASH_REMATCH.
__sphere_is_answer() (
    local counts='^([(][(]|let) *[[:alnum:]_]+ *([+][+]|--|[-+]=[^&|,<>=]*)[ )]*$'
    local asks='(__sphere_reader )?([efz]?grep|diff|cmp) '
    local words="([^()'\"]|'[^']*'|\"[^\"]*\")*"
    local assigns="^[[:alnum:]_]+\+?=\"?[$][(]($words[|])? *$asks$words[)]\"?$"
    [[ ! -e $__sphere_folder/failed && ($1 =~ $assigns|$counts || ($2 != 0 && $1 =~ ^$asks)) ]]
)

__sphere_on_error() {
    local status=$1 line=$2 ok=$__sphere_ok
    shift 2
    [[ $- == *e* || $__sphere_stepping ]] || return 0
    [[ ${BASH_SOURCE[1]} != "${BASH_SOURCE[0]}" ]] || line=${BASH_LINENO[1]}
    # `[[ ]]`, `(( ))` and a failed redirection leave PIPESTATUS as it was.
    __sphere_judge "" "$@"
    ((__sphere_worst == status)) || set -- "$status"
    if ((${!#} == 1)) && __sphere_is_answer "$BASH_COMMAND" "$BASH_SUBSHELL"; then
        __sphere_judge "$ok 141" "${@:1:$#-1}"
    else
        __sphere_judge "$ok 141" "$@"
    fi
    ((__sphere_worst == 0)) || __sphere_fail "$__sphere_worst" "$line" "$@"
    if ((status == 141)); then
        ((${!#} != 141)) || [[ " $ok " == *" 141 "* ]] || __sphere_has_cause ||
            __sphere_fail 141 "$line" "$@"
        # The file says that a SIGPIPE was forgiven, and its content that the status is on its way up.
        if ((BASH_SUBSHELL)) || [[ ${FUNCNAME[1]-main} != main ]]; then echo; fi \
            >| "$__sphere_folder/sigpipe"
    fi
    # Step over this status: errexit is off until the next command begins.
    __sphere_stepping=1
    set +e -T
}

# By default tee drops all its outputs when one reader leaves.
tee() { command tee -p "$@" && :; }

# A status of 1 that `ok_exit` allows for grep must not excuse a file that is cut short.
if [[ " $__sphere_ok " == *" 1 "* ]]; then
    __sphere_unpack() { command "$@" || return $(($? == 1 ? 2 : $?)); }
    for __sphere_name in gzip gunzip zcat pigz bgzip bzip2 bzcat xz unxz xzcat zstd zstdcat; do
        type -P "$__sphere_name" > /dev/null &&
            eval "$__sphere_name() { __sphere_unpack $__sphere_name \"\$@\" && :; }"
    done
fi

# With no argument, bash's own `wait` gives 0 whatever became of the jobs.
wait() {
    local job
    if (($#)); then
        for job; do [[ $job == *[!0-9]* ]] || unset "__sphere_jobs[$job]"; done
    elif [[ ${__sphere_parent-} == "$BASHPID" ]]; then
        for job in "${!__sphere_jobs[@]}"; do __sphere_reap "$job"; done
    fi
    builtin wait "$@" && :
}

trap '__sphere_on_error $? $LINENO "${PIPESTATUS[@]}"; [[ -z $__sphere_stepping ]] ||
    trap "set -e +T; __sphere_stepping=; trap - DEBUG" DEBUG' ERR
shopt -s inherit_errexit
set -o errexit -o errtrace -o pipefail

# The rest serves the calls that shell.py puts into a command. Most commands have none, and parsing
# it would add a tenth to the cost of a tiny task.
[[ $__sphere_has_calls ]] || return 0

# Stands wherever a pipeline's status is used, and gives that status without its SIGPIPEs.
__sphere_status() {
    local status=$1
    shift
    __sphere_judge "" "$@"
    ((__sphere_worst == status)) || return "$status"
    __sphere_judge "$__sphere_ok 141" "$@"
    ((__sphere_worst)) || __sphere_judge 141 "$@"
    return "$__sphere_worst"
}

# Stands before `&&`. The last argument keeps $_ as it was, for `mkdir a && cd $_`.
__sphere_then() { __sphere_status "${@:1:$#-1}"; }

# Stands after a `grep`, `diff` or `cmp` before `&&`. Its 1 is an answer, and the rest are failures.
__sphere_asked() {
    __sphere_status "$@" && :
    __sphere_answer=$?
    ((__sphere_answer == 1)) || return "$__sphere_answer"
    ((${!#} == 1)) || return 1
    __sphere_judge "$__sphere_ok 141" "${@:2:$#-2}"
    return "$__sphere_worst"
}

# Whether one of the command's programs writes to a file or pipe that it has opened itself.
__sphere_has_side_output() (
    set +ef
    for process in /proc/[0-9]*; do
        read -r about < "$process/stat" || continue
        [[ $about =~ \)\ .\ [0-9]+\ $$\  && $about != *" (bash) "* ]] || continue
        for file in "$process"/fd/*; do
            number=${file##*/}
            [[ $number != [012] && (-f $file || -p $file) ]] || continue
            [[ $file -ef /proc/self/fd/$number ]] && continue
            [[ $(< "$process/fdinfo/$number") =~ flags:.[0-7]*[12]$'\n' ]] && builtin exit 0
        done
    done 2> /dev/null
    builtin exit 1
)

# Whether a program that feeds standard input, directly or through others, may yet open a file.
__sphere_may_write_later() (
    set +ef
    filters=" bash yes seq cat tac head tail tr cut sort shuf uniq grep sed paste join comm fold rev"
    filters+=" nl od xxd hexdump base64 dd openssl gzip pigz bzip2 bzcat xz xzcat zstd zstdcat timeout "
    awk_writes='print.*[>|]|system|getline| -f'
    pipes=(/proc/self/fd/0)
    for ((next = 0; next < ${#pipes[@]} && next < 100; next++)); do
        for process in /proc/[0-9]*; do
            [[ -p $process/fd/1 && $process/fd/1 -ef ${pipes[next]} ]] || continue
            read -r name < "$process/comm" && mapfile -d '' words < "$process/cmdline" || continue
            if [[ $name == ?(g|m)awk ]]; then
                [[ ${words[*]} =~ $awk_writes ]] && builtin exit 0
            else
                [[ $filters == *" $name "* ]] || builtin exit 0
            fi
            pipes+=("$process/fd/0")
        done
    done 2> /dev/null
    builtin exit 1
)

# A reader has ended. Its writers go on for as long as SIGPIPE could cut another output short.
__sphere_drain() {
    local IFS= rest rounds=0
    exec > /dev/null
    while read -rd '' -n1 rest; do
        if __sphere_has_side_output; then
            timeout --foreground 0.5 cat || :
        elif ! __sphere_may_write_later; then
            break
        elif ((rounds++ < 16)); then
            head -c 64M
        else
            echo "a program was stopped, having written 1 GiB more after its reader had left:" \
                "if it never ends, add \`|| true\` to the pipeline" >&2
            builtin exit 125
        fi
    done
}

__sphere_reader() {
    if [[ $1 =~ ^(eval|source|\.)$ ]] || declare -F -- "$1" > /dev/null; then
        trap '__sphere_drain || :' EXIT
        "$@"
    else
        local status=0
        "$@" || status=$?
        __sphere_drain || :
        return "$status"
    fi
}

# After a loop that writes files: SIGPIPE would cut the loop itself short.
__sphere_loop_reader() {
    local status=0
    "$@" || status=$?
    cat > /dev/null
    return "$status"
}

# `exit` raises no error, so `echo $(exit 1)` would pass. A function that fails does raise one.
__sphere_return() { return "$1"; }
__sphere_watch_exits() {
    exit() {
        local status=${1-$?}
        ((BASH_SUBSHELL == 0)) || __sphere_return "$status"
        builtin exit "$status"
    }
}

# Stands after each `&`, with its line.
__sphere_started() {
    [[ ${__sphere_parent-} == "$BASHPID" ]] || __sphere_jobs=() __sphere_parent=$BASHPID
    __sphere_jobs[$!]=$1
    ((BASH_SUBSHELL)) || [[ $(trap -p EXIT) ]] || trap '__sphere_on_exit $?' EXIT
}

# A job that the command ends with `kill` has not failed.
__sphere_reap() {
    local status=0 line=${__sphere_jobs[$1]}
    unset "__sphere_jobs[$1]"
    builtin wait "$1" || status=$?
    __sphere_judge "$__sphere_ok 141 143" "$status"
    ((__sphere_worst == 0)) || [[ $- != *e* ]] || __sphere_fail "$status" "$line" "$status"
}

# Waits for the jobs that still hold standard output, and briefly for the others.
__sphere_on_exit() {
    local job deadline=$((SECONDS + 5))
    [[ ! -e $__sphere_folder/failed ]] || return 0
    for job in "${!__sphere_jobs[@]}"; do
        while [[ -e /proc/$job ]] && ((SECONDS < deadline)); do sleep 0.02; done
        if [[ ! -e /proc/$job || /proc/$job/fd/1 -ef /proc/$$/fd/1 ]]; then __sphere_reap "$job"; fi
    done
}
