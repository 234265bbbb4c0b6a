"""Random operations through either of two mounts must act as they do on a local folder."""

import errno
import os
import random
import stat

import pytest

from tests.support.files import (
    KEEP_SIZE,
    PUNCH_HOLE,
    copy_file_range,
    du,
    fallocate,
    opened,
    rename,
    usage,
)

NAMES = ["f", "g", "h", "d", "e", "d/f", "d/g", "d/e", "e/f", "d/e/f"]


def write(path, flags, position, data):
    with opened(path, os.O_WRONLY | flags) as file:
        return os.pwrite(file, data, position)


def punch(path, start, length):
    with opened(path, os.O_WRONLY) as file:
        fallocate(file, PUNCH_HOLE | KEEP_SIZE, start, length)


def copy_range(source, target, start, position, size):
    with opened(source, os.O_RDONLY) as reader, opened(target, os.O_WRONLY) as writer:
        if not os.path.sameopenfile(reader, writer):
            return copy_file_range(reader, writer, size, start, position)
    return None


def facts(path):
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode, sorted(os.listdir(path))
    content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else path.read_bytes()
    return (
        status.st_mode,
        status.st_nlink,
        status.st_size,
        content,
        {name: os.getxattr(path, name) for name in os.listxattr(path, follow_symlinks=False)},
    )


def random_operation(chance, small=False):
    """With `small`, most leave no hole, and so suit the change log."""
    one, other = chance.choice(NAMES), chance.choice(NAMES)
    position, size = chance.randrange(20_000), chance.randrange(1, 10_000)
    position *= not small or chance.random() < 0.1
    data = chance.randbytes(size)
    flags = chance.choice([0, os.O_APPEND, os.O_TRUNC, os.O_EXCL])
    rename_flags = chance.choice([0, 0, 1, 2])
    mode = chance.choice([0o700, 0o755, 0o777])
    weighted = {
        "write": (6, lambda root: write(root / one, os.O_CREAT | flags, position, data)),
        "truncate": (2, lambda root: os.truncate(root / one, position)),
        "punch": (1, lambda root: punch(root / one, position, size)),
        "copy": (2, lambda root: copy_range(root / one, root / other, size // 2, position, size)),
        "mkdir": (2, lambda root: (root / one).mkdir()),
        "rmdir": (1, lambda root: (root / one).rmdir()),
        "unlink": (2, lambda root: (root / one).unlink()),
        "rename": (4, lambda root: rename(root / one, root / other, rename_flags)),
        "link": (1, lambda root: os.link(root / one, root / other, follow_symlinks=False)),
        "symlink": (0.5, lambda root: os.symlink(other, root / one)),
        "chmod": (1, lambda root: (root / one).chmod(mode)),
        "xattr": (1, lambda root: os.setxattr(root / one, "user.mark", data[:9])),
        "look": (8, lambda root: facts(root / one)),
    }
    (name,) = chance.choices(list(weighted), [weight for weight, _ in weighted.values()])
    return f"{name} {one} {other}", weighted[name][1]


def outcome(operation, *arguments):
    try:
        return operation(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def times(path):
    status = path.lstat()
    return status.st_ino, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns, status.st_blocks


def assert_usage_is_du(top):
    """`du` rounds each file up to blocks of 512 bytes, and counts the folder itself."""
    for folder in (top, top / "d", top / "e", top / "d/e"):
        if outcome(lambda path: stat.S_ISDIR(path.lstat().st_mode), folder) is True:
            size, files = usage(folder)
            assert files + 1 == du(folder, "--inodes")
            assert size <= du(folder, "--block-size=1") <= size + 511 * files


@pytest.mark.parametrize("seed", range(int(os.environ.get("SECTOR_SEEDS", 3))))
def test_operations_on_paths(a, b, tmp_path, seed):
    os.setxattr(a, "user.sector.durability", b"fsync" if seed % 3 == 2 else b"close")
    chance = random.Random(seed)
    for step in range(300):
        what, operation = random_operation(chance)
        assert outcome(operation, chance.choice([a, b])) == outcome(operation, tmp_path), (
            step,
            what,
        )
        name = chance.choice([".", *NAMES])
        assert outcome(times, a / name) == outcome(times, b / name), (step, what, name)
        if step % 60 == 59:
            assert_usage_is_du(b)
    for name in NAMES:
        assert (
            outcome(facts, a / name) == outcome(facts, b / name) == outcome(facts, tmp_path / name)
        )


@pytest.mark.parametrize("seed", range(int(os.environ.get("SECTOR_SEEDS", 1))))
def test_operations_under_leases(a, b, tmp_path, seed, durability):
    """One mount works alone in each new folder, and then the other must see what it saw."""
    chance = random.Random(seed)
    for top in map(str, range(8)):
        (a / top).mkdir()
        (tmp_path / top).mkdir()
        for step in range(60):
            what, operation = random_operation(chance, small=True)
            assert outcome(operation, a / top) == outcome(operation, tmp_path / top), (step, what)
        seen = {name: outcome(times, a / top / name) for name in NAMES}
        assert {name: outcome(times, b / top / name) for name in NAMES} == seen
        for name in NAMES:
            assert outcome(facts, b / top / name) == outcome(facts, tmp_path / top / name)
        assert_usage_is_du(a / top)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SECTOR_SEEDS", 3))))
def test_operations_on_a_file_that_stays_open_on_both(a, b, tmp_path, seed):
    """A mount reads its own writes at once, and the other's once they are synced."""
    chance = random.Random(seed)
    with opened(a / "f") as first, opened(b / "f") as second, opened(tmp_path / "f") as model:
        current = first
        for step in range(250):
            position, size = chance.randrange(300_000), chance.randrange(1, 40_000)
            data = chance.randbytes(size)
            action = chance.choices(
                ["write", "read", "truncate", "punch", "switch"], [8, 8, 1, 1, 2]
            )
            for file in (current, model):
                if action == ["write"]:
                    os.pwrite(file, data, position)
                elif action == ["truncate"]:
                    os.ftruncate(file, position)
                elif action == ["punch"]:
                    fallocate(file, PUNCH_HOLE | KEEP_SIZE, position, size)
            if action == ["switch"]:
                os.fsync(current)
                current = second if current == first else first
            if action == ["read"]:
                assert os.pread(current, size, position) == os.pread(model, size, position), step
                assert os.fstat(current).st_size == os.fstat(model).st_size, step
    assert (a / "f").read_bytes() == (b / "f").read_bytes() == (tmp_path / "f").read_bytes()
