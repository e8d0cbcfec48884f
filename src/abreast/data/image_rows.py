"""Find a row's images, in its columns and in its messages, and write a mark into its text where each belongs.

An image's place is an image part of a message, or `<image>` in a text. A place without an image of its own takes the
next one of the column `images` or `image`. If there are no places, the images open the user's first message.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from abreast.data import pixels
from abreast.data.fields import canonical_role
from abreast.data.images import MARK
from abreast.errors import InputError
from abreast.log import count

COLUMNS = ("images", "image")
PLACEHOLDER = "<image>"
_TEXT_COLUMNS = ("prompt", "messages", "conversations", "text", "completion", "chosen", "rejected")
_OTHER_MEDIA = ("video", "videos", "audio", "audios", "pixel_values")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path")

# Gets a field's name and an image's source, and returns the text that stands for it.
Marker = Callable[[str, object], str]


def has_images(row: Mapping[str, object]) -> bool:
    return bool(column_sources(row)) or any(_is_image_part(part) for part in _parts(row))


def column_sources(row: Mapping[str, object]) -> list[tuple[str, object]]:
    """The field's name and the source of each image in the row's columns."""
    found: list[tuple[str, object]] = []
    for name in COLUMNS:
        value = row.get(name)
        if isinstance(value, list | tuple):
            found += [(f"{name}[{index}]", source) for index, source in enumerate(value)]
        elif value is not None and not (isinstance(value, str) and not value):  # as a table's empty cell
            found.append((name, value))
    return found


def sources(row: Mapping[str, object]) -> list[object]:
    """Of all the row's images."""
    in_parts = (_part_source(part) for part in _parts(row) if _is_image_part(part))
    return [source for _, source in column_sources(row)] + [source for source in in_parts if source is not None]


def check_text_row(row: Mapping[str, object]) -> None:
    """For a row without images, in a data set that has a column for them."""
    if any(name in row for name in COLUMNS):
        mark_images(row, lambda *_: "", re.compile(PLACEHOLDER))


def refuse_other_media(row: Mapping[str, object]) -> None:
    for name in _OTHER_MEDIA:
        value = row.get(name)
        if value is not None and not (isinstance(value, list | str) and not value):
            raise InputError(f"field {name!r} is refused: abreast reads text, and images in 'images'. Remove it.")


def mark_images(row: Mapping[str, Any], mark: Marker, placeholders: re.Pattern[str]) -> dict[str, Any]:
    """The row with marks in its texts, and without its image columns. `mark` is called in a fixed order."""
    fields = column_sources(row)
    if len({name.partition("[")[0] for name, _ in fields}) > 1:
        raise InputError("it has both 'image' and 'images'. Put them all in 'images'.")
    marks = [mark(name, source) for name, source in fields]
    marked = {name: value for name, value in row.items() if name not in COLUMNS}
    placed = False
    # Each column counts from the first image, since both sides of a pair may repeat the prompt.
    for name in (name for name in _TEXT_COLUMNS if row.get(name) is not None):
        column = _Column(marks, mark, placeholders)
        marked[name] = column.mark(name, row[name])
        if column.places and column.places != len(marks):
            raise InputError(
                f"field {name!r} has places for {count(column.places, 'image')}, but the row has {len(marks)}"
                f"{''.join(f', {pixels.describe(source)}' for _, source in fields[:3] if pixels.is_path(source))}. "
                f"Give one image for each image part and each {PLACEHOLDER}."
            )
        placed |= bool(column.places)
    return marked if placed or not marks else _open_with("".join(marks), marked)


def map_sources(row: Mapping[str, Any], change: Callable[[Any], object]) -> dict[str, Any]:
    """The row with `change` applied to the source of each image in its columns."""
    changed = dict(row)
    for name in (name for name in COLUMNS if row.get(name) is not None):
        changed[name] = [*map(change, row[name])] if isinstance(row[name], list | tuple) else change(row[name])
    return changed


def with_decoded_images(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with PIL images where `datasets` would have decoded them, for a user's function."""
    opener = pixels.Opener(max_pixels=sys.maxsize)  # they were checked when the row was read

    def decode(source: object) -> object:
        is_local = isinstance(source, Mapping) and (source.get("bytes") or pixels.is_path(source.get("path")))
        return opener.open(source)[0] if is_local else source

    return map_sources(row, decode)


def relative_to(folder: Path, row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with the relative paths in its image columns taken from `folder`."""

    def locate(source: object) -> object:
        if isinstance(source, Mapping) and not source.get("bytes"):
            return {**source, "path": locate(source.get("path"))}
        return os.fspath(folder / os.path.expanduser(source)) if source and pixels.is_path(source) else source  # noqa: PTH111

    return map_sources(row, locate)


def with_images_in_column(row: dict[str, Any]) -> dict[str, Any]:
    """The same row in LLaMA-Factory's form: with `<image>` in place of each image part, and all sources in `images`."""
    if not any(map(_is_image_part, _parts(row))):
        return row
    found: list[object] = []

    def mark(_: str, source: object) -> str:
        found.append(source)
        return f"\ufdd0{len(found) - 1}\ufdd1"

    def unmark(value: object, own: list[object]) -> object:
        if isinstance(value, str):
            own += [found[int(number)] for number in MARK.findall(value)]
            return MARK.sub(PLACEHOLDER, value)
        if isinstance(value, dict):
            return {key: unmark(item, own) for key, item in value.items()}
        return [unmark(item, own) for item in value] if isinstance(value, list) else value

    marked, images = mark_images(row, mark, re.compile(PLACEHOLDER)), list[object]()
    for name in (name for name in _TEXT_COLUMNS if name in marked):
        own: list[object] = []
        marked[name] = unmark(marked[name], own)
        if images and own and own != images:
            raise InputError(f"field {name!r} has other images than the field before it. Put them all in the prompt.")
        images = images or own
    return marked | {"images": images}


def prompt_without_pixels(row: dict[str, Any]) -> object:
    """The row's prompt for a log, with `<image>` in place of an image part."""
    return with_images_in_column({name: row[name] for name in ("prompt", *COLUMNS) if name in row})["prompt"]


def thumbnails(row: Mapping[str, object]) -> list[str]:
    return [url for source in sources(row) if (url := pixels.thumbnail(source))]


class _Column:
    """Marks one column's value. `places` counts those that have no image of their own."""

    def __init__(self, marks: list[str], mark: Marker, placeholders: re.Pattern[str]) -> None:
        self._marks, self._mark, self._placeholders = marks, mark, placeholders
        self.places = 0

    def mark(self, name: str, value: object) -> object:
        if isinstance(value, list | tuple):
            return [self._mark_message(f"{name}[{index}]", message) for index, message in enumerate(value)]
        return self._mark_message(name, value)

    def _mark_message(self, name: str, message: object) -> object:
        if not isinstance(message, Mapping):
            return self._mark_text(message)
        key = _content_key(message)
        content = message.get(key)
        if isinstance(content, list | tuple):
            content = _join_marks([self._mark_part(f"{name}.{key}[{i}]", part) for i, part in enumerate(content)])
        else:
            content = self._mark_part(f"{name}.{key}", content)
        if _role(message) == "assistant" and MARK.search(_texts(content)):
            raise InputError(f"field {name!r} is the assistant's turn, and has an image. Move it to the user's.")
        return {**message, key: content}

    def _mark_part(self, name: str, part: object) -> object:
        if _is_image_part(part):
            source = _part_source(part)
            return _text_part(self._next_mark() if source is None else self._mark(name, source))
        if isinstance(part, Mapping) and "text" in part:
            return {**part, "text": self._mark_text(part["text"])}
        return self._mark_text(part)

    def _mark_text(self, text: object) -> object:
        if not isinstance(text, str):
            return text
        if MARK.search(text):
            raise InputError("its text has the noncharacters U+FDD0 and U+FDD1, which mark images. Remove them.")
        return self._placeholders.sub(lambda _: self._next_mark(), text)

    def _next_mark(self) -> str:
        self.places += 1
        return "".join(self._marks[self.places - 1 : self.places])


def _open_with(marks: str, row: dict[str, Any]) -> dict[str, Any]:
    """Put the marks before the user's first message, in every column that holds that message, or before the prompt."""
    first = None
    for name in _TEXT_COLUMNS:
        value = row.get(name)
        if isinstance(value, str) and name in ("prompt", "text") and first is None:
            row[name], first = marks + value, value
        messages = [value] if isinstance(value, Mapping) else value if isinstance(value, list) else []
        users = (i for i, message in enumerate(messages) if isinstance(message, Mapping) and _role(message) == "user")
        if (index := next(users, None)) is None:
            continue
        key = _content_key(message := messages[index])
        content = message.get(key)
        if first in (None, _texts(content)):
            parts = _join_marks([marks, *content] if isinstance(content, list) else [marks, content])
            row[name] = [*messages[:index], {**message, key: parts}, *messages[index + 1 :]]
            first = _texts(content)
    return row


def _join_marks(parts: list[object]) -> list[object]:
    """Join a mark with the text beside it, so that no separator of two text parts comes between them."""
    joined: list[object] = []
    for part in parts:
        before, after = _text_of(joined[-1]) if joined else None, _text_of(part)
        if before is not None and after is not None and (before.endswith("\ufdd1") or MARK.match(after)):
            joined[-1] = _text_part(before + after)
        else:
            joined.append(part)
    return joined


def _parts(row: Mapping[str, object]) -> list[object]:
    found: list[object] = []
    for name in _TEXT_COLUMNS:
        value = row.get(name)
        for message in value if isinstance(value, list | tuple) else [value]:
            content = message.get(_content_key(message)) if isinstance(message, Mapping) else None
            found += content if isinstance(content, list | tuple) else [content]
    return found


def _is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") in _IMAGE_TYPES or (part.get("type") is None and part.get("image") is not None)


def _part_source(part: Any) -> object:
    """In the notations of transformers, OpenAI and Anthropic. None if the part only marks a place."""
    part = part.get("source") or part
    if (encoded := part.get("base64") or part.get("data")) is not None:
        return f"data:;base64,{encoded}"
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def _content_key(message: Mapping[str, object]) -> str:
    return "value" if message.get("from") is not None else "content"


def _role(message: Mapping[str, object]) -> str:
    return canonical_role(str(message.get("from") or message.get("role")))


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _text_of(part: object) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") in (None, "text") else part
    return text if isinstance(text, str) else None


def _texts(content: object) -> str:
    return "".join(_text_of(part) or "" for part in (content if isinstance(content, list) else [content]))
