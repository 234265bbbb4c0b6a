"""bash in which a failure is never passed over. prelude.bash is the other half of this module.

- A line that fails ends the command, as with `bash -e -o pipefail`. So does a failure whose status
  bash drops: in a command or process substitution, in a background job, or before `&&`.
- A status in `ok_exit` is no failure, so the next line runs.
- A program that SIGPIPE ends because its reader has left has not failed, so `sort | head -1` works.
  If it may write elsewhere too, the rest of its output is read and dropped, and it runs to its end.

bash has no hook for a pipe, an `&` or a status that is tested, so calls are put into the text.
"""

import contextlib
import functools
import itertools
import re
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from sphered.model.protocol import Command
from sphered.runner.task_io import Failed

PRELUDE = Path(__file__).with_name("prelude.bash")
BROKEN_PIPE = 128 + signal.SIGPIPE
MOST_EDITS = 500

_RECKON = ' || { __sphere_status $? "${PIPESTATUS[@]}"; } '
# bash passes over a failure before `&&`, so these end the list there and start another.
_SPLIT = '; __sphere_then $? "${PIPESTATUS[@]}" "$_" '
_SPLIT_AFTER_SEARCH = (
    ' && : $((__sphere_answer = 0)) "$_" || __sphere_asked $? "${PIPESTATUS[@]}"; '
    '__sphere_return "$__sphere_answer" "$_" '
)
_PIPE = re.compile(r"(?<![|>])\|(?!\|)&?")
_STATUS_IS_USED = re.compile(r"&&|\|\||[;\n](?=\s*(?:then|do)\s)")
_SUBSTITUTION = re.compile(r"[$<>]\(|`")
_NEGATION = re.compile(r"(?<!\S)!\s")
_BACKGROUND = re.compile(r"(?<![&<>|;])&(?![&>])")
_LIST_END = re.compile(rf"\|\||{_BACKGROUND.pattern}|[;)]|(?<!\\)\n|\Z")
_PIPELINE_END = re.compile(rf"&&|{_LIST_END.pattern}")
_PROGRAM_END = re.compile(rf"{_PIPELINE_END.pattern}|{_PIPE.pattern}")
_PROGRAM_START = (
    r"(?:\A|[;&|\n({)]|\b(?:if|elif|while|until|then|else|do)\s)(?:\s|\\\n|\w+=\S*\s)*+"
)
_TEST = re.compile(
    _PROGRAM_START + r"(?=\(\(|(?:!|\[\[?|test|false|let|read|type|which|hash|command -v)[\s&])"
)
_SEARCH = re.compile(_PROGRAM_START + r"(?=(?:[efz]?grep|diff|cmp)\s)")
_READER = re.compile(r"""(?:\s|\\\n)*+(?:\w+=[^\s'"$`\\]*+ +)*+(?=[\w./$"])(?!\w+=)""")
_READING_BLOCK = re.compile(r"(?:>\(|(?<![|>])\|&?\s*(?:\{\s|\((?!\()))")
_KEYWORD = re.compile(r"(?:while|until|for|if|case|select|time|exec)\s")
# These are left alone only to save a process.
_READS_ALL = re.compile(
    r"(?:sort|wc|uniq|cut|tr|cat|tac|tail|tee|gzip|paste)(?!\S)"
    r"|[gm]?awk\s(?!.*(?:exit|-f))|sed\s(?![^\n]*[qQ])|grep\s(?![^\n]*-\w*[qmlL])",
    re.DOTALL,
)
_WRITING_LOOP = re.compile(r"(?:(?<!2)>(?!&)|SPHERE_OUTDIR)(?:(?!\bdo\b).)*\bdone\s*\Z", re.DOTALL)
_ENDLESS_LOOP = re.compile(r"while\s+(?:true|:)|\(\([^;]*;\s*;")
# Text in which quotes are all that can change what an operator means.
_SIMPLE = r"""(?:(?!case\s|\$'|<<)(?:[^'"`\\#(\[{]|'[^']*+'|"[^"`\\({]*+"))*+"""
_UNQUOTED, _QUOTED = re.compile(_SIMPLE), re.compile(_SIMPLE + "'[^']*+")

Edit = dict[int, str]  # what to insert at each offset


def shell_variables(command: Command, folder: Path, memory: int) -> dict[str, str]:
    """Returns the variables that load and configure prelude.bash.

    The prelude records failures in `folder`, where `require_success` reads them.
    """
    return {
        "BASH_ENV": str(PRELUDE),
        "__sphere_folder": str(folder),
        "__sphere_ok": " ".join(map(str, command.ok_exit)),
        "__sphere_memory": str(memory >> 10 or ""),
        "__sphere_has_calls": "" if instrumented(command.text) == command.text else "yes",
    }


def require_success(command: Command, status: int, folder: Path) -> None:
    """Raises Failed if the command failed, by the shell's `status` and the prelude's records."""
    line, pipeline = 0, [status]
    with contextlib.suppress(FileNotFoundError, ValueError):
        status, line, *pipeline = map(int, (folder / "failed").read_text().split("\n")[0].split())
    if not line and status == BROKEN_PIPE and (folder / "sigpipe").exists():
        status = 0
    if not line and status in command.ok_exit:
        return
    if status == 1:  # as grep gives when the program before it has failed
        status = next((each for each in pipeline if each not in (0, 1, BROKEN_PIPE)), 1)
    lines = command.text.rstrip().split("\n")
    number = -status if status < 0 else status - 128
    name = signal.Signals(number).name if number in set(signal.Signals) else ""
    reason = f"was killed by {name or number}" if status < 0 else f"exited with status {status}"
    reason += f" ({name})" if name and status > 0 else ""
    reason += f" at line {line}" if line and len(lines) > 1 else ""
    # Of a pipeline that goes on over several lines, bash names the last.
    text = re.split(r"(?<![|\\])\n", "\n".join(lines[: line or None]))[-1]
    hint = _hint(command, status, text, pipeline)
    raise Failed(f"the command {reason}" + (f" ({hint})" if hint else ""))


def _hint(command: Command, status: int, text: str, pipeline: list[int]) -> str:
    programs = _PIPE.split(text)
    failed = [text]
    if len(programs) == len(pipeline):
        failed = [each for each, code in zip(programs, pipeline, strict=True) if code == status]
    if status == 1 and all("grep" in each for each in failed):
        return f"if that only means no match, set ok_exit = {sorted({*command.ok_exit, 1})}"
    return {
        126: "a program in `files` must be executable: chmod +x it",
        127: "a program must be in `environment`, on every node, or listed in `files` and run as "
        "./NAME",
        BROKEN_PIPE: "it wrote to a pipe whose reader had left, so some of its work is missing",
    }.get(status, "")


@functools.lru_cache(maxsize=16)
def instrumented(text: str) -> str:
    """The command with the prelude's calls in it. Every line keeps its number."""
    script = _Script(text)
    found = itertools.chain(script.readers(), script.uses(), script.jobs())
    edits = list(itertools.islice(found, MOST_EDITS + 1))
    if len(edits) > MOST_EDITS:
        raise Failed(
            f"the command has over {MOST_EDITS} pipes, tests and background jobs: "
            "make it a script, and list that in `files`"
        )
    # A bare `exit` in a trap keeps the shell's status, and could not do so through a function.
    if "exit" in text and _SUBSTITUTION.search(text) and "trap" not in text:
        edits.insert(0, {0: "__sphere_watch_exits; "})
    return script.edited(edits)


class _Script:
    """Only bash knows an operator from the same letters in quotes, so it is asked when in doubt."""

    def __init__(self, text: str) -> None:
        self._text = text

    def edited(self, edits: list[Edit]) -> str:
        text = self._text
        insertions = [insertion for edit in edits for insertion in edit.items()]
        for at, added in sorted(insertions, key=lambda insertion: insertion[0])[::-1]:
            text = text[:at] + added + text[at:]
        return text

    def readers(self) -> Iterator[Edit]:
        text = self._text
        if "lastpipe" in text:  # a reader would then be the shell itself, and not end
            return
        for pipe in _PIPE.finditer(text):
            reader = _READER.match(text, pipe.end())
            if not reader or _KEYWORD.match(text, at := reader.end()):
                continue
            if _READS_ALL.match(text, at):
                continue
            is_loop = _WRITING_LOOP.search(text, 0, pipe.start()) and not _ENDLESS_LOOP.search(text)
            call = "__sphere_loop_reader " if is_loop else "__sphere_reader "
            yield from self._if_valid(pipe.start(), {at: call})
        for block in _READING_BLOCK.finditer(text):
            edit = {block.end(): " trap '__sphere_drain || :' EXIT; "}
            yield from self._if_valid(block.start(), edit)

    def uses(self) -> Iterator[Edit]:
        text = self._text
        pipes = [pipe.start() for pipe in _PIPE.finditer(text)]
        for use in _STATUS_IS_USED.finditer(text):
            at = use.start()
            follows_pipe = bool(pipes) and pipes[0] < at
            if not ((follows_pipe or use[0] == "&&") and self._is_syntax(at)):
                continue
            if use[0] == "&&" and (split := self._split(at)):
                yield split
                continue
            if not follows_pipe:
                continue
            # `!` would make a success of the SIGPIPE before it could be taken out.
            negated = [{end: "{ ", at: f"{_RECKON}; }} "} for end in self._negations(at, pipes)]
            for edit in (*negated, {at: _RECKON}):
                if _parses(self.edited([edit])):
                    yield edit
                    break

    def jobs(self) -> Iterator[Edit]:
        for job in _BACKGROUND.finditer(self._text):
            line = self._text.count("\n", 0, job.start()) + 1
            yield from self._if_valid(job.start(), {job.end(): f" __sphere_started {line}; "})

    def _split(self, at: int) -> Edit | None:
        """Makes a failure count before the `&&` at `at`, unless something else looks at it."""
        end = self._first(_LIST_END, at + 2)
        if not end or end[0] in ("||", "&") or at in self._test_ends:
            return None
        edit = {at: _SPLIT_AFTER_SEARCH if at in self._search_ends else _SPLIT}
        return edit if _parses(self.edited([edit])) else None

    @functools.cached_property
    def _test_ends(self) -> set[int]:
        return self._ends(_TEST, _PIPELINE_END)

    @functools.cached_property
    def _search_ends(self) -> set[int]:
        return self._ends(_SEARCH, _PROGRAM_END)

    def _ends(self, before: re.Pattern[str], operators: re.Pattern[str]) -> set[int]:
        starts = (each.end() for each in before.finditer(self._text, 0, self._text.rfind("&&") + 1))
        ends = (self._first(operators, start) for start in starts if self._is_syntax(start))
        return {end.start() for end in ends if end}

    def _first(self, operators: re.Pattern[str], start: int) -> re.Match[str] | None:
        """The first of `operators` that is not inside the command at `start`."""
        text = self._text
        for operator in operators.finditer(text, start):
            at = operator.start()
            if _QUOTED.fullmatch(text, start, at) or not _parses(f": && {text[start:at]}"):
                continue
            if not operator[0].strip() or self._is_syntax(at):  # a line may end in a comment
                return operator
        return None

    def _negations(self, use: int, pipes: list[int]) -> Iterator[int]:
        """The end of the `!` that the pipeline before `use` starts with, if it has one."""
        text = self._text
        for negation in reversed(list(_NEGATION.finditer(text, 0, use))):
            start = negation.end()
            breaks = re.compile(r"&&|\|\||;|(?<![|\\])\n").finditer(text, start, use)
            if any(self._is_syntax(each.start()) for each in breaks):
                return
            if any(start < pipe < use for pipe in pipes) and self._is_syntax(negation.start()):
                yield start

    def _if_valid(self, operator: int, edit: Edit) -> Iterator[Edit]:
        is_simple = _UNQUOTED.fullmatch(self._text, 0, operator)
        if is_simple or (self._is_syntax(operator) and _parses(self.edited([edit]))):
            yield edit

    def _is_syntax(self, at: int) -> bool:
        is_escaped = (at - len(self._text[:at].rstrip("\\"))) % 2
        if is_escaped or _QUOTED.fullmatch(self._text, 0, at):
            return False
        is_simple = bool(_UNQUOTED.fullmatch(self._text, 0, at))
        return is_simple or not _parses(self.edited([{at: " || || "}]))


def require_syntax(text: str) -> None:
    if complaint := _syntax_error(text):
        raise Failed(f"the command is not valid: {complaint}")


def _parses(text: str) -> bool:
    return not _syntax_error(text)


def _syntax_error(text: str) -> str:
    check = subprocess.run(
        ["bash", "-O", "extglob", "-n"], input=text.encode(), capture_output=True
    )
    if check.returncode == 0 and b"syntax error" not in check.stderr:
        return ""
    return check.stderr.decode(errors="replace").strip() or "bash cannot parse it"
