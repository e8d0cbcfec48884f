"""One rank's call of a collective, and what it takes for two calls to match."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# What must be equal, in the order in which a difference explains the others.
ASPECTS = ("label", "op", "dtype", "shape", "reduce_op", "root")


class Fingerprint(NamedTuple):
    """Hashes of a call's parts, where 0 is a part that it does not have."""

    essence: int
    even_shape: int
    origin: int

    def conflicts(self, other: "Fingerprint", *, strict: bool) -> bool:
        optional = [(self.even_shape, other.even_shape), (self.origin, other.origin) if strict else (0, 0)]
        return self.essence != other.essence or any(a and b and a != b for a, b in optional)


@dataclass(frozen=True)
class Call:
    op: str
    dtype: str = ""
    shape: str = ""
    reduce_op: str = ""
    root: int | None = None
    even_shape: str = ""  # of an all_to_all that gives no splits: compared only with another that gives none
    label: str = ""  # of the exchange that it is part of
    line: str = ""  # the user's `path:number`
    direct: bool = False  # written by the user, rather than made by DDP, FSDP or DTensor

    def __str__(self) -> str:
        tensor = self.dtype + (self.shape or self.even_shape)
        details = [tensor, self.reduce_op, "" if self.root is None else f"root {self.root}"]
        text = f"{self.op}({', '.join(filter(None, details))})"
        return f'"{self.label}": {text}' if self.label else text

    @cached_property
    def essence(self) -> tuple[object, ...]:
        # A scalar and a vector of one are the same bytes, and healthy programs mix them.
        return tuple("[]" if (value := getattr(self, aspect)) == "[1]" else value for aspect in ASPECTS)

    @cached_property
    def origin(self) -> str:
        """The line, where lines are compared. Hosts may keep the same file in different folders."""
        return self.line.rpartition("/")[2] if self.reduce_op and self.direct and not self.label else ""

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(*(zlib.crc32(part.encode()) for part in (repr(self.essence), self.even_shape, self.origin)))


def difference(a: Call, b: Call) -> str | None:
    """The aspect in which two calls differ. All but "line" are faults."""
    for aspect, ours, theirs in zip(ASPECTS, a.essence, b.essence, strict=True):
        if ours != theirs:
            return aspect
    if a.even_shape and b.even_shape and a.even_shape != b.even_shape:
        return "shape"
    return "line" if a.origin and b.origin and a.origin != b.origin else None
