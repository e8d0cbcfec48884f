"""Images by reference: `Picture`, and how one is written in a text and in a sequence of tokens.

In a sequence, an image is a run of negative ids that are made from its digest: a head, and then one body id repeated.
So two sequences are equal only where their images are, and whatever shares prefixes needs to know nothing of images.
`token_ids` gives the ids that the model reads.
"""

import hashlib
import re
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from abreast.errors import InputError

Key = tuple[int, int]  # the head, which is odd, and the body id, which is even

# In a text, an image is its key between two noncharacters, which Unicode reserves for a program's own use.
MARK = re.compile("\ufdd0([0-9a-f,-]*)\ufdd1")
BLANK_MARK = "\ufdd0\ufdd1"  # of any image

_pictures: "weakref.WeakValueDictionary[Key, Picture]" = weakref.WeakValueDictionary()


class Layout(NamedTuple):
    """What a processor writes for an image.

    Attributes:
        tokens: The ids that stand for the image, with those that open, divide and close it.
        margins: The white space before and after them, which is tokenised with the text around.
        grid: Its frames, rows and columns of patches, if the model's positions depend on those.
    """

    tokens: tuple[int, ...]
    margins: tuple[str, str] = ("", "")
    grid: tuple[int, ...] = ()


class Picture:
    """An image, without its pixels. `find_pictures` finds it for as long as something holds it, as a batch does.

    Attributes:
        digest: Of the image as it is stored.
        size: Its width and height.
        source: Where this process reads it, as `data.pixels` takes it. Each rank sets it from its own copy of the row.
        portable: Whether `source` is pickled with it, as for an image that no row holds.
    """

    digest: bytes
    size: tuple[int, int]
    layout: Layout
    key: Key
    source: object = None
    portable = False

    @classmethod
    def of(cls, digest: bytes, size: tuple[int, int], layout: Layout, sent: object = None) -> "Picture":
        """This process's one object for the image. With `sent`, that is its source, and travels with it."""
        bits = hashlib.blake2b(digest + repr(tuple(layout)).encode(), digest_size=8).digest()
        head, body = (int.from_bytes(half) >> 3 for half in (bits[:4], bits[4:]))
        picture = cls()
        picture.digest, picture.size, picture.layout, picture.key = digest, size, layout, (-2 * head - 1, -2 * body - 2)
        picture = _pictures.setdefault(picture.key, picture)
        if sent is not None:
            picture.source, picture.portable = sent, True
        return picture

    @property
    def mark(self) -> str:
        return f"\ufdd0{self.key[0]:x},{self.key[1]:x}\ufdd1"

    @property
    def run(self) -> np.ndarray:
        """[tokens] int32: its ids in a sequence."""
        return np.repeat(np.array(self.key, np.int32), [1, len(self.layout.tokens) - 1])

    def __reduce__(self) -> tuple[Callable[..., "Picture"], tuple[object, ...]]:
        return Picture.of, (self.digest, self.size, self.layout, self.source if self.portable else None)


def marked_pictures(text: str) -> list[Picture]:
    """The images whose marks are in a text, in order."""
    return [_look_up(*(int(part, 16) for part in key.split(","))) for key in MARK.findall(text)]


def has_images(tokens: np.ndarray) -> bool:
    return bool(len(tokens)) and bool(tokens.min() < 0)


def find_pictures(tokens: np.ndarray) -> Iterator[tuple[slice, Picture]]:
    """Each image in a sequence, and where it lies."""
    for start in np.flatnonzero((tokens < 0) & (tokens % 2 == 1)).tolist():
        picture = _look_up(*tokens[start : start + 2].tolist())
        yield slice(start, start + len(picture.layout.tokens)), picture


def token_ids(tokens: ArrayLike) -> np.ndarray:
    """A copy of a sequence, with the tokenizer's ids in place of its images' own."""
    ids = np.array(tokens, np.int32)
    for span, picture in list(find_pictures(ids)):
        ids[span] = picture.layout.tokens
    return ids


def cut_before(tokens: np.ndarray, position: int) -> int:
    """The last position up to this one at which the sequence can be cut, which is not inside an image."""
    while _is_inside(tokens, position):
        position -= 1
    return position


def cut_after(tokens: np.ndarray, position: int) -> int:
    """As `cut_before`, the first from this one on."""
    while _is_inside(tokens, position):
        position += 1
    return position


def _is_inside(tokens: np.ndarray, position: int) -> bool:
    return position < len(tokens) and tokens[position] < 0 and tokens[position] % 2 == 0


def _look_up(head: int, body: int) -> Picture:
    if (picture := _pictures.get((head, body))) is None:
        raise InputError("A sample names an image that is no longer held. Use a sample only in the step of its batch.")
    return picture
