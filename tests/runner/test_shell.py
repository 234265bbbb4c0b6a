import gzip

import pytest

from sphered.runner import shell
from sphered.runner.task_io import Lane

LINES = 300_000
NUMBERS = b"".join(b"%d\n" % number for number in range(LINES))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("head -1", b"a\n"),
        ("yes | head -1", b"y\n"),
        ("yes |\n  LC_ALL=C head -1 > top\ncat top", b"y\n"),
        ("yes | cat | head -1 && echo then", b"y\nthen\n"),
        ("yes | head -1 || echo otherwise", b"y\n"),
        ("if yes | grep -q y; then echo found; else echo missed; fi", b"found\n"),
        ("if ! yes | grep -q y; then echo missed; else echo found; fi", b"found\n"),
        ("! yes | awk '{n++; exit}' || echo read", b"read\n"),
        ("set -eu; yes | head -1; echo on", b"y\non\n"),
        ("first=$(yes | head -1) && echo $first", b"y\n"),
        ("first=`yes | head -1`; echo $first $(yes | head -1)", b"y y\n"),
        ("top() { yes | head -1; }; top; (top); top | cat; top", b"y\n" * 4),
        ("{ yes; } | head -1; head -1 <(yes)", b"y\ny\n"),
        ("yes | { read -r word; echo $word; }", b"y\n"),
        ("yes | while read -r word; do echo $word; break; done", b"y\n"),
        ("while true; do echo y; done | head -1", b"y\n"),
        ("exec 3> log; yes | head -1", b"y\n"),
        ("trap 'echo bye' EXIT; yes | head -1", b"y\nbye\n"),
        ("yes | head -1 & wait", b"y\n"),
        ("cat | awk 'NR > 1 && NR < 3 || 0' && echo \"&& |x &\" # &&", b"b\n&& |x &\n"),
        ("cat | wc -l; [[ a && ! '' ]] && ((1 && 2|x)) && cat <<E\n&& |x\nE", b"2\n&& |x\n"),
        ("cat /dev/zero | head -c 2; tr -dc a < /dev/urandom | head -c 1", b"\0\0a"),
        ("awk 'BEGIN {while (1 > 0) print 1}' | head -1", b"1\n"),
        ("sleep 100 > /dev/null & yes | head -1; kill $!", b"y\n"),
        ("seq 99999 | xargs -n 9999 echo | head -c 2", b"1 "),
        ("top() { yes | head -1; }; top && (top) && echo then", b"y\ny\nthen\n"),
        ("yes | grep -q y && echo found", b"found\n"),
        ("case b in a|b) echo 'a|b &' a\\|b;; esac", b"a|b & a|b\n"),
    ],
)
def test_a_reader_that_leaves_early_fails_nothing_and_skips_nothing(bench, text, expected):
    assert bench.output(bench.command(text, bench.input(b"a\nb\n"))) == expected


@pytest.mark.parametrize(
    "text",
    [
        "bad\necho on",
        "bad | cat",
        "bad | yes | head -1",
        "bad | yes | head -1 && true",
        "bad | grep x",
        "yes | head -1; bad; true",
        "yes | head -1; (bad; true); true",
        "yes | head -1; (exit 3); true",
        "twice() { bad; true; }; twice | cat",
        "count=$(bad; echo 1)",
        "count=$(bad | grep -c x); true",
        'echo "$(bad | wc -l)"',
        "export count=`bad`",
        "for name in $(bad); do true; done",
        "cat <(bad)",
        "echo $(false || exit 3)",
        "true | eval 'bad; true'",
        "while read -r line; do true; done < <(bad)",
        "echo a > >(cat > /dev/null; sleep 0.1; bad)",
        "bad & wait; true",
        "sh -c 'sleep 0.1; exit 3' &",
        "sh -c 'exit 3' | cat > file & true & wait",
        "(sh -c 'exit 3' & wait); true",
        "bad > x && sort x > y\nwc -l < x",
        "true && bad | cat &&  # or ||\n  true  # ||\ntrue || true",
        "[ -d . ] && bad && echo 'a || b' $(true || true); true",
        "{ bad; true; } && true",
        "echo $(bad && true)",
        "bad | grep -q x && true; true",
        "if true; then bad && true; fi; true",
    ],
)
@pytest.mark.parametrize("ok_exit", [(0,), (0, 1)])
def test_a_failure_anywhere_fails_the_command(bench, text, ok_exit):
    text = f"bad() {{ sh -c 'exit 3' && :; }}; {text}"
    outcome = bench.command(text, bench.input(b""), ok_exit=ok_exit)
    assert "exited with status 3" in outcome.failure


@pytest.mark.parametrize(
    "text",
    [
        "false || true",
        "false | cat || true",
        "if word=$(false; false); then exit 9; fi",
        "word=$(false) || true",
        "word=$(exit 3) || true; word=$(exit)",
        "shopt -s lastpipe; echo a | read -r word",
        "set +e; false; word=$(false); cat <(false)",
        "yes | head -0; set +e; false",
        "[ -e nothing ] && exit 9",
        "true && [[ -e a || -e b ]] && exit 9; ((0)) && exit 9; test -e a && exit 9",
        "command -v nothing > /dev/null && exit 9; ! echo | cat > /dev/null && exit 9",
        "echo a | LC_ALL=C grep -qE 'x|y;' && exit 9; cmp -s /dev/null /dev/zero && exit 9",
        "set -u; [ -e a ] && grep -q x a && exit 9",
        "ls nothing && exit 9 || true; ls nothing &&\n  { exit 9; } ||\n  true",
        "if ls nothing && true; then exit 9; fi; while grep x nothing && true; do exit 9; done",
        "both() { ls nothing && exit 9; }; both || true",
        "test $(grep -c x /dev/null) = 0; cat <(grep x /dev/null)",
        'n=$(grep -c x /dev/null); n="$(echo a | grep -m1 -E \'(x|y)\')"; [ -z "$n" ]',
        "n=0; ((n++)); (( n -= 1 )); let n++; [ $n = 1 ]",
        "sleep 100 & kill $!",
        "false & wait $! || true",
        "true & true & wait -n; wait",
    ],
)
def test_a_failure_that_the_command_handles_is_none(bench, text):
    assert bench.output(bench.command(f"{text}\necho on", bench.input(b""))) == b"on\n"


@pytest.mark.parametrize(
    "text", ["n=$(false | grep -c x)", "N=$(grep -c x) false", "n=$(false)", "((n > 0))"]
)
def test_a_1_that_is_no_answer_is_a_failure(bench, text):
    assert "status 1" in bench.command(f"{text}; echo on", bench.input(b"")).failure


@pytest.mark.parametrize(
    "text",
    [
        "mkdir kept && cd $_ && basename $PWD",
        "echo kept > file; grep -q k file && cat $_",
        "[[ kept =~ (.*) ]]; ((n++)); n=$(grep -c x); echo ${BASH_REMATCH[1]}",
    ],
)
def test_the_shells_own_variables_are_left_alone(bench, text):
    assert bench.output(bench.command(text, bench.input(b""))) == b"kept\n"


def test_a_background_job_that_a_signal_ends_has_failed(bench):
    text = "sh -c 'kill -ABRT $$' &\nsleep 0.1\nwait"
    assert "(SIGABRT) at line 1" in bench.command(text, bench.input(b"")).failure


@pytest.mark.parametrize(
    "text",
    [
        "tee >(head -1 > /dev/null) > all",
        "env tee >(head -1 > /dev/null) | cat > all",
        "tee all | head -1",
        "env tee all | cat | grep -q 1",
        "awk '{print > \"all\"; print}' | head -1",
        "awk '{print; kept[NR] = $0} END {for (n = 1; n <= NR; n++) print kept[n] > \"all\"}'"
        " | cat | head -1",
        "sh -c 'seq 0 299999 && seq 0 299999 > all' | head -1",
        "sed 'w all' | { read -r first; }",
        "split -l 9999; for part in x*; do cat $part >> all; echo $part; sleep 0.01; done | sed q",
    ],
)
def test_a_reader_that_leaves_early_cuts_no_other_output_short(bench, text):
    outcome = bench.command(f'{text}\nmv all "$SPHERE_OUTDIR"', bench.input(NUMBERS))
    assert bench.output(outcome, lane=Lane.FILE) == NUMBERS


@pytest.mark.parametrize(
    "text",
    [
        "kill -PIPE $$",
        "exit 141",
        "mkfifo pipe; head -0 pipe & cat > pipe; echo on",
        "yes | head -1; cat | sh -c 'kill -PIPE $$'",
    ],
)
def test_any_other_sigpipe_is_a_failure(bench, text):
    assert "SIGPIPE" in bench.command(text, bench.input(NUMBERS)).failure


def test_an_unknown_program_that_never_ends_is_stopped_and_the_way_out_is_named(bench):
    text = "sh -c 'yes; true' | head -1 2> said || grep -o '|| true' said"
    assert bench.output(bench.command(text, bench.input(b""))) == b"y\n|| true\n"


def test_a_status_in_ok_exit_skips_no_later_line(bench):
    text = "grep z > hits\nwc -l < hits\ngrep z hits | wc -l\ngrep z hits"
    assert bench.output(bench.command(text, bench.input(b"a\n"), ok_exit=(0, 1))) == b"0\n0\n"


@pytest.mark.parametrize("ok_exit", [(0,), (0, 1)])
def test_a_file_that_is_cut_short_is_not_taken_for_no_match(bench, ok_exit):
    (bench.files / "cut.gz").write_bytes(gzip.compress(NUMBERS, 1)[:9999])
    failure = bench.command("zcat < cut.gz | grep 1", bench.input(b""), ok_exit=ok_exit).failure
    assert "exited with status" in failure and "ok_exit" not in failure


def test_ok_exit_is_suggested_only_for_the_line_with_grep(bench):
    failures = [
        bench.command(text, bench.input(b"a\n")).failure
        for text in ("true\ncat | grep z |\n  wc -l", "grep a\nfalse")
    ]
    assert "ok_exit = [0, 1]" in failures[0]
    assert failures[1] == "the command exited with status 1 at line 2"


def test_a_simple_command_is_prepared_without_a_process(monkeypatch):
    monkeypatch.delattr(shell, "_parses")
    unchanged = "awk '/a|b/ && $2 > 1 || x & 1' | sort | uniq -c"
    assert shell.instrumented(unchanged) == unchanged
    assert shell.instrumented("sort | head") == "sort | __sphere_reader head"
