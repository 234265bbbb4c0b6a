from types import SimpleNamespace

import pytest
import trio
import trio.testing

from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.pages import FilePages
from sectorfs.mount.cache.sizes import KernelSize, ReplyKind
from sectorfs.mount.kernel.interface import KernelNotice

READER, OTHER = 7, 8


def tell(sizes, size, pid=OTHER):
    return sizes.reply_size(sizes.begin(pid, ReplyKind.ATTRIBUTES, now=0), size, now=0)


def test_no_size_is_told_past_a_pages_zeros_until_that_page_is_dropped():
    sizes = KernelSize(300)
    sizes.read_ended(300)
    drop = sizes.begin_drop()
    assert tell(sizes, 500) == 300
    sizes.end_drop(drop)
    assert tell(sizes, 500) == 500


def test_a_page_that_is_read_during_a_drop_may_outlast_it():
    sizes = KernelSize(300, zeros_from=300)
    drop = sizes.begin_drop()
    sizes.read_ended(400)
    sizes.end_drop(drop)
    assert tell(sizes, 500) == 400


def test_a_request_that_a_drop_has_overtaken_gets_the_size_that_the_kernel_keeps():
    sizes = KernelSize(300, zeros_from=300)
    drop = sizes.begin_drop()
    reply = sizes.begin(READER, ReplyKind.ATTRIBUTES, now=0)
    sizes.end_drop(drop)
    assert sizes.reply_size(reply, 500, now=0) == 300


def test_a_smaller_size_does_not_count_while_the_kernel_is_truncating():
    sizes = KernelSize(3584)
    truncation = sizes.begin(OTHER, ReplyKind.CHANGE, now=0)
    tell(sizes, 2048, READER)
    sizes.heard_from(READER)
    assert sizes.ceiling == 3584
    sizes.reply_size(truncation, 2048, now=0)
    sizes.heard_from(OTHER)
    assert sizes.ceiling == 2048


@pytest.mark.parametrize(("end", "ceiling"), [(355, 327), (100, 299)])
def test_a_write_that_was_on_its_way_may_have_voided_a_smaller_size(end, ceiling):
    sizes = KernelSize(327)
    tell(sizes, 299, READER)
    sizes.heard_from(READER)
    sizes.write_came(end)
    assert sizes.ceiling == ceiling


@pytest.mark.parametrize("answered", ["during the drop", "after it", None])
def test_a_drop_ends_by_voiding_the_sizes_that_it_held_back(answered):
    async def drop():
        async with trio.open_nursery() as nursery:
            pages = FilePages(1, KernelSize(300, zeros_from=300), kernel, nursery)
            pages.may_be_cached = True
            pages.invalidate()
            await trio.testing.wait_all_tasks_blocked()
            reply = answered and pages.begin_reply(0, ReplyKind.ATTRIBUTES)
            if answered == "during the drop":
                assert pages.reply_size(500, 0, reply) == 300
            assert not voided
            notice.finished.set()
            await pages.finish_dropping()
            assert voided == ([1] if answered else [])
            if answered == "after it":
                assert pages.reply_size(500, 0, reply) == 300
            assert pages.reply_size(500, 0, None) == 500

    notice, voided = KernelNotice(b""), []
    kernel = SimpleNamespace(
        drop_pages=lambda *_: notice, drop_attributes=voided.append, has_request=lambda: False
    )
    trio.run(drop)


async def test_an_open_waits_for_a_notice_from_before_the_last_close(nursery):
    async def reopen():
        caches.opened(attr)
        await caches.finish_opening(attr.ino)
        answered.set()

    notice, answered = KernelNotice(b""), trio.Event()
    changes = SimpleNamespace(watch=lambda *_: None)
    kernel = SimpleNamespace(drop_pages=lambda *_: notice)
    caches = MountCaches(SimpleNamespace(), changes, kernel, nursery)
    attr = SimpleNamespace(ino=9, size=300, version=1)
    caches.opened(attr)
    caches.pages(attr.ino).may_be_cached = True
    caches.pages(attr.ino).invalidate()
    caches.closed(attr.ino)
    nursery.start_soon(reopen)
    await trio.testing.wait_all_tasks_blocked()
    assert not answered.is_set()
    notice.finished.set()
    await answered.wait()


def test_a_smaller_size_counts_once_its_caller_has_woken_undisturbed():
    sizes = KernelSize(9000)
    tell(sizes, 300, READER)
    sizes.bump_attr_version()
    sizes.heard_from(READER)
    tell(sizes, 300, READER)
    assert sizes.ceiling == 9000
    sizes.heard_from(READER)
    assert sizes.ceiling == 300


def test_a_smaller_size_is_doubted_if_the_kernel_reads_beyond_it():
    sizes = KernelSize(9000)
    tell(sizes, 300, READER)
    sizes.heard_from(READER)
    sizes.asked_for(0)
    assert sizes.ceiling == 300
    sizes.asked_for(4096)
    assert sizes.ceiling == 9000


def test_only_the_repeat_of_a_refused_read_may_shrink_the_file():
    sizes = KernelSize(9000)
    assert not sizes.may_shrink(READER, 0, 8192, 300, now=0)
    sizes.refused(0, 8192, 300)
    assert not sizes.may_shrink(READER, 8192, 12288, 8192, now=0)
    assert sizes.may_shrink(READER, 0, 4096, 300, now=0)
    sizes.heard_from(READER)
    assert sizes.ceiling == 300


def test_a_repeat_is_refused_if_the_kernel_might_ignore_its_end():
    for intervene in (KernelSize.bump_attr_version, lambda sizes: tell(sizes, 5000)):
        sizes = KernelSize(9000)
        sizes.refused(0, 8192, 300)
        intervene(sizes)
        assert not sizes.may_shrink(READER, 0, 4096, 300, now=0)


def test_a_repeat_is_awaited_until_its_reader_has_moved_on_or_time_is_up():
    sizes = KernelSize(9000)
    sizes.expect_repeat(READER, now=0)
    sizes.heard_from(READER, reading=True)
    assert sizes.awaits_repeat(now=0.1)
    sizes.heard_from(READER)
    assert not sizes.awaits_repeat(now=0.1)
    sizes.expect_repeat(READER, now=0)
    assert not sizes.awaits_repeat(now=1)
