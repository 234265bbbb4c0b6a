"""The attributes that tell which job made an output, and from what. No I/O happens here."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sectorfs.protocol.jobs import INPUTS_XATTR, JOB_XATTR, SKIPPED_XATTR, SPEC_XATTR

OWNER_XATTR = b"user.sphere.owner"
MAX_VALUE = 60 << 10  # Linux reads no value over 64 KiB


@dataclass
class Provenance:
    """What a job's outputs say of their making."""

    name: bytes
    uid: int
    spec: bytes
    inputs: dict[bytes, None] = field(default_factory=dict)  # their paths, in order

    @property
    def signature(self) -> dict[bytes, bytes]:
        """By these a job knows an output of its own."""
        return {JOB_XATTR: self.name, OWNER_XATTR: b"%d" % self.uid}

    def add_inputs(self, paths: Iterable[bytes]) -> None:
        self.inputs |= dict.fromkeys(paths)

    def xattrs(self, skipped: bytes) -> dict[bytes, bytes]:
        listed = b"".join(path.replace(b"\n", b"\\n") + b"\n" for path in self.inputs)
        texts = {SPEC_XATTR: self.spec, INPUTS_XATTR: listed}
        texts |= {SKIPPED_XATTR: skipped} if skipped else {}
        return self.signature | {name: _cut_short(text) for name, text in texts.items()}


def _cut_short(text: bytes) -> bytes:
    if len(text) <= MAX_VALUE:
        return text
    end = text.rfind(b"\n", 0, MAX_VALUE) + 1
    return text[:end] + b"[and %d more lines]\n" % len(text[end:].splitlines())
