"""bash with pipefail, in which a program that SIGPIPE ends has not failed.

pipefail alone gives `sort | head -1` the status 141. That would hide a real failure further left,
and skip whatever follows `&&`. So wherever a pipeline's status is used, it is first worked out
again without the 141s.
"""

import functools
import re
import subprocess

PRELUDE = r"""
unset BASH_ENV
set -o pipefail -o errtrace
__sphere_status() {
    local status=$1 each
    if ((status == 141)); then
        status=0
        for each in "${@:2}"; do ((each == 0 || each == 141)) || status=$each; done
    fi
    return "$status"
}
# With errexit on, step over a status of 141 and turn errexit on again for the next command.
trap '__sphere_status $? "${PIPESTATUS[@]}" && [[ $- == *e* ]] && set +e &&
    trap "set -e; trap - DEBUG" DEBUG' ERR
trap '__sphere_status $? "${PIPESTATUS[@]}" && exit 0 || exit $?' EXIT
"""

_RECKON = ' || { __sphere_status $? "${PIPESTATUS[@]}"; } '
_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_STATUS_IS_USED = re.compile(r"&&|\|\||[;\n](?=\s*(?:then|do)\s)")
MOST_USES = 200


@functools.lru_cache(maxsize=16)
def forgiving_sigpipe(text: str) -> str:
    """Only bash knows an `&&` from one in quotes, so it is asked about each."""
    if not (pipe := _PIPE.search(text)):
        return text
    uses = [use.start() for use in _STATUS_IS_USED.finditer(text, pipe.end())]
    for at in reversed(uses[:MOST_USES]):
        changed = text[:at] + _RECKON + text[at:]
        if not _parses(text[:at] + " || || " + text[at:]) and _parses(changed):
            text = changed
    return text


def _parses(text: str) -> bool:
    check = subprocess.run(
        ["bash", "-O", "extglob", "-n"], input=text.encode(), capture_output=True
    )
    return check.returncode == 0 and b"syntax error" not in check.stderr
