import random
import zlib
from html.parser import HTMLParser

import pytest

from sectorfs.errors import SectorError
from sphered.cli.report.page import render, stragglers
from sphered.jobs.recorder import MAX_BARS, MAX_LANES, Recorder, Trace
from sphered.model.record import XATTR_PREFIX, Bar, Cause, Ending, Record
from sphered.model.status import JobState, JobStatus
from sphered.scheduler.work import Node

NODE = Node("spe-1", "slave-1", "/east/rack", 2)


class Clocked(Recorder):
    def __init__(self, now=0.0):
        self.now = now
        super().__init__(lambda: self.now)

    def run(self, trace, seconds):
        self.begin(trace)
        self.now += seconds
        self.end(trace)

    def stored(self):
        return Record.from_xattrs(self.snapshot().to_xattrs())

    def page(self, name="job", **status):
        status = JobStatus(JobState.DONE, submitted=1e9, ended=1e9 + self.now, **status)
        return render(name, status, self.stored(), 0)


def done(segment, node=NODE, stage="sort", **more):
    return Trace(stage, node, segment, **{"ending": Ending.DONE, **more})


def test_a_quarter_of_a_million_attempts_keep_exact_totals_and_their_straggler():
    recorder, dice = Clocked(), random.Random(1)
    nodes = [Node(f"spe-{n}", "", f"/site-{n % 4}/rack", 8) for n in range(120)]
    running = [done(0, node) for node in nodes for _ in range(8)]
    slow = done(7, nodes[0], describe=lambda: "'big.log'")
    for trace in [slow, *running]:
        recorder.begin(trace)
    for number in range(250_000):
        recorder.now += 0.001
        place = number % len(running)
        recorder.end(running[place])
        cause = Cause.RETRY if dice.random() < 0.001 else Cause.FIRST
        running[place] = done(number, running[place].node, cause=cause, bytes_read=3)
        recorder.begin(running[place])
    recorder.end(slow)
    recorder.end_all()
    record, xattrs = recorder.stored(), recorder.snapshot().to_xattrs()
    (stage,) = record.stages
    assert stage.attempts == sum(bar.count for bar in record.bars) == 250_961
    assert stage.bytes_read == sum(host.bytes_read for host in record.hosts) == 750_000
    assert stage.retries == len(record.incidents) + record.more_incidents > 200
    assert stage.median == pytest.approx(960, rel=0.03)
    assert [each.what for each in stragglers(record)] == ["'big.log'"]
    assert len(record.bars) <= MAX_BARS and sum(map(len, xattrs.values())) < 120_000
    assert len(recorder.page()) < 1 << 20


def test_any_number_of_hosts_stages_and_sites_stays_within_a_files_attributes():
    recorder, dice = Clocked(), random.Random(2)
    for number in range(3000):
        name = dice.randbytes(200).hex()
        trace = done(number, Node(name, "", f"/{name}/r", 1), name, why=name, cause=Cause.RETRY)
        trace.read_from[name[::-1]] = 1
        recorder.begin(trace)
    recorder.end_all()
    sizes = list(map(len, recorder.snapshot().to_xattrs().values()))
    assert max(sizes) < 64 << 10 < sum(sizes) < 1 << 20
    record = recorder.stored()
    assert (len(record.bars), record.undrawn) == (MAX_LANES, 3000 - MAX_LANES)
    assert sum(flow.read for flow in record.flows) == 3000


def test_a_take_over_keeps_what_was_done_and_loses_what_was_running():
    first = Clocked()
    first.run(done(0), 1)
    first.begin(done(1))
    second = Clocked(5)
    second.carry_on(first.stored())
    second.run(done(1), 1)
    record = second.stored()
    assert [bar.ending for bar in record.bars] == [Ending.DONE, Ending.LOST, Ending.DONE]
    assert (record.take_overs, len(record.hosts), record.stages[0].done) == ([5000], 1, 2)


@pytest.mark.parametrize(
    "xattrs",
    [
        {XATTR_PREFIX: b"text"},
        {XATTR_PREFIX: zlib.compress(bytes(8 << 20))},
        Record(bars=[Bar(3, 0, 0, 0, 0, 0)], take_overs=[1]).to_xattrs(),
        Record(take_overs=[-1]).to_xattrs(),
    ],
)
def test_a_damaged_record_is_refused(xattrs):
    with pytest.raises(SectorError, match="damaged"):
        Record.from_xattrs(xattrs)


def test_users_text_stays_text():
    def parsed(text):
        recorder, shape, words = Clocked(), [], []
        node = Node(text, "", f"/{text}", 1)
        for seconds, ending in [(1, Ending.DONE), (9, Ending.FAILED)]:
            trace = done(0, node, text, ending=ending, why=text, describe=lambda: text)
            trace.written_to[text] = 1
            recorder.run(trace, seconds)
        parser = HTMLParser()
        parser.handle_starttag = lambda name, pairs: shape.append((name, [key for key, _ in pairs]))
        parser.handle_data = words.append
        parser.feed(recorder.page(text, error=text, output=text))
        return shape, "".join(words).count(text)

    shape, shown = parsed("""plain/text""")
    assert parsed("""x/"'></title></style><script>a()</script><img src=x>&amp;<!--""") == (
        shape,
        shown,
    )
    assert shown > 15
    assert not {"src", "href"} & {key for _, keys in shape for key in keys}


def test_a_name_that_is_not_utf_8_is_shown_escaped():
    assert rb"caf\udce9" in Clocked().page("caf\udce9").encode()
