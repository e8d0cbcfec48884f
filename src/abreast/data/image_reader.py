"""`ImageReader`: a model's processor, applied to one image at a time."""

import functools
import itertools
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from abreast import threads
from abreast.data import image_rows, pixels
from abreast.data.images import Layout, Picture, find_pictures
from abreast.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

_READ_AHEAD = 4  # images. The tiles of one can take 50 MB.
_MAX_LAYOUTS = 4096
_processing = threading.RLock()  # a processor's tokenizer cannot serve two threads


class Processed(NamedTuple):
    """A processor's outputs for one image. Each of `per_token` is [tokens], and lines up with the layout's."""

    layout: Layout
    tensors: dict[str, Tensor]
    per_token: dict[str, Tensor]


class ImageReader:
    """Makes pictures of rows' images, and the model's inputs of pictures. The processor is loaded at the first image.

    Attributes:
        in_use: Whether any row so far has had an image, or a column for one. The loader sets it, on every rank alike.
    """

    def __init__(self, load_processor: Callable[[], ProcessorMixin], opener: pixels.Opener) -> None:
        self._load_processor, self.opener = load_processor, opener
        self.in_use = False
        self._layouts: dict[tuple[int, int], Layout] = {}
        self._waiting: deque[Picture] = deque()
        self._ahead: dict[Picture, Future[Processed]] = {}
        self._pool = threads.Pool(1)

    def __reduce__(self) -> tuple[type["ImageReader"], tuple[object, ...]]:
        """It is attached to a tokenizer, which a script may pickle."""
        return type(self), (self._load_processor, self.opener)

    def __deepcopy__(self, _: object) -> "ImageReader":
        return self

    @functools.cached_property
    def processor(self) -> Any:
        with _processing:
            return self._load_processor()

    @functools.cached_property
    def placeholder(self) -> str:
        """What the chat template writes for an image: the processor's token, and any that open and close it."""
        token, ends = self.processor.image_token, [{"type": "text", "text": text} for text in ("zq0", "zq1")]
        message = {"role": "user", "content": [ends[0], {"type": "image"}, ends[1]]}
        template = self.processor.chat_template or self.processor.tokenizer.chat_template
        if not template:
            return token
        with _processing:
            text = self.processor.tokenizer.apply_chat_template([message], chat_template=template, tokenize=False)
        between = text.partition("zq0")[2].partition("zq1")[0].strip()
        return between if token in between else token

    def read_row(self, row: dict[str, Any]) -> tuple[dict[str, Any], tuple[Picture, ...]]:
        """The row with a mark for each image in its text, and its pictures, which the caller must hold."""
        image_rows.refuse_other_media(row)
        if not image_rows.has_images(row):
            image_rows.check_text_row(row)
            return row, ()
        pictures: list[Picture] = []

        def mark(name: str, source: object) -> str:
            try:
                pictures.append(self.read(source))
            except InputError as error:
                raise InputError(f"field {name!r}: {error}") from None
            return pictures[-1].mark

        return image_rows.mark_images(row, mark, self._placeholders), tuple(pictures)

    def locate(self, row: Mapping[str, Any], pictures: Sequence[Picture]) -> None:
        """Give the pictures that any rank's `read_row` made their sources, from this rank's copy of the row."""
        self.in_use |= bool(pictures) or any(name in row for name in image_rows.COLUMNS)
        remaining = iter(pictures)

        def mark(_: str, source: object) -> str:
            picture = next(remaining)
            picture.source = picture.source if picture.portable else source
            return ""

        if pictures:
            image_rows.mark_images(row, mark, self._placeholders)

    def read(self, source: object, *, portable: bool = False) -> Picture:
        """Decode an image, to check it and to learn its size. A `portable` picture takes its pixels along."""
        image, digest = self.opener.open(source)
        layout = self._layouts.get(image.size) or self._process(image).layout
        if len(self._layouts) < _MAX_LAYOUTS:
            self._layouts[image.size] = layout
        if portable:
            data = pixels.encode(image)
            return Picture.of(pixels.digest(data), image.size, layout, data)
        picture = Picture.of(digest, image.size, layout)
        picture.source = picture.source if picture.portable else source
        return picture

    def read_ahead(self, sequences: Iterable[np.ndarray], unless: Callable[[Picture], bool]) -> None:
        """Start to process these sequences' images in the background, in this order, and a few at a time."""
        pictures = (picture for tokens in sequences for _, picture in find_pictures(tokens))
        self._pool.close()
        self._waiting, self._ahead = deque(itertools.filterfalse(unless, dict.fromkeys(pictures))), {}
        self._start_more()

    def inputs(self, picture: Picture) -> Processed:
        future = self._ahead.pop(picture, None)
        if picture in self._waiting:
            self._waiting.remove(picture)
        self._start_more()
        return future.result() if future else self._load(picture)

    def reopen(self, picture: Picture) -> "Image":
        source = picture.source
        try:
            image, digest = self.opener.open(source)
        except InputError as error:
            raise InputError(f"An image that was read at first is now missing on some rank: {error}") from None
        if digest != picture.digest:
            raise InputError(f"{pixels.describe(source)} has changed since its row was read, or differs between hosts.")
        return image

    def with_placeholders(self, tokens: np.ndarray) -> list[int]:
        """A sequence's ids as they were before the processor expanded its images and put margins around them."""
        with _processing:
            tokenizer = self.processor.tokenizer
            placeholder = tokenizer.encode(self.placeholder, add_special_tokens=False)
            ids: list[int] = []
            start, margin = 0, ""
            for span, picture in find_pictures(tokens):
                before, after = picture.layout.margins
                ids += _without_margins(tokenizer, tokens[start : span.start].tolist(), margin, before) + placeholder
                start, margin = span.stop, after
            return ids + _without_margins(tokenizer, tokens[start:].tolist(), margin, "")

    def _start_more(self) -> None:
        while self._waiting and len(self._ahead) < _READ_AHEAD:
            picture = self._waiting.popleft()
            self._ahead[picture] = self._pool.submit(functools.partial(self._load, picture))

    def _load(self, picture: Picture) -> Processed:
        processed = self._process(self.reopen(picture))
        if processed.layout != picture.layout:
            raise InputError("This processor is refused: it writes different tokens for images of the same size.")
        return processed

    @functools.cached_property
    def _placeholders(self) -> re.Pattern[str]:
        spellings = self.placeholder, self.processor.image_token, image_rows.PLACEHOLDER
        return re.compile("|".join(map(re.escape, spellings)))

    def _process(self, image: "Image") -> Processed:
        with _processing:
            try:
                outputs = self.processor(
                    text=[self.placeholder], images=[[image]], add_special_tokens=False, return_tensors="pt"
                )
            except ValueError as error:
                raise InputError(f"the processor refuses an image of {image.width} x {image.height}: {error}") from None
            tokenizer, ids = self.processor.tokenizer, outputs.pop("input_ids")
            texts = {token: tokenizer.decode([token]) for token in set(ids[0].tolist())}
        tokens = ids[0].tolist()
        start, *_, last = (index for index, token in enumerate(tokens) if texts[token].strip())
        before, after = ("".join(map(texts.__getitem__, part)) for part in (tokens[:start], tokens[last + 1 :]))
        outputs.pop("attention_mask", None)
        tensors = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        by_token = [name for name in tensors if name.endswith("token_type_ids")]
        per_token = {name: tensors.pop(name)[0, start : last + 1] for name in by_token}
        grid = tuple(tensors["image_grid_thw"][0].tolist()) if "image_grid_thw" in tensors else ()
        return Processed(Layout(tuple(tokens[start : last + 1]), (before, after), grid), tensors, per_token)


def _without_margins(tokenizer: PreTrainedTokenizerBase, ids: list[int], first: str, last: str) -> list[int]:
    """A margin may share a token with the text beside it. Only the tokens that it touches are written anew."""
    if first:
        count = next((n for n in range(1, len(ids)) if len(tokenizer.decode(ids[:n])) >= len(first)), len(ids))
        rest = str(tokenizer.decode(ids[:count])).removeprefix(first)
        ids = tokenizer.encode(rest, add_special_tokens=False) + ids[count:]
    if last:
        count = next((n for n in range(1, len(ids)) if len(tokenizer.decode(ids[-n:])) >= len(last)), len(ids))
        rest = str(tokenizer.decode(ids[-count:])).removesuffix(last)
        ids = ids[:-count] + tokenizer.encode(rest, add_special_tokens=False)
    return ids


def reader_of(tokenizer: object) -> ImageReader | None:
    """The reader that came with a vision model's tokenizer, if the trainer takes images."""
    return getattr(tokenizer, "abreast_images", None)
