"""From an image as a row holds it to pixels, as a viewer would show them.

A source is a PIL image, bytes, a path, a `data:` URL, a web address, or `{"bytes": ..., "path": ...}` as in `datasets`.
Errors say what is wrong with the source, and the caller adds the row and the field.
"""

import base64
import hashlib
import io
import os
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard
from urllib.parse import unquote, urlsplit

import numpy as np

from abreast.data.fields import abbreviate
from abreast.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 64_000_000
_MAX_BYTES = 2**28  # of a file or a download
_THUMBNAIL_SIZE = (160, 160)
_FETCH_TIMEOUT = 30.0  # seconds
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # for some others, pillow starts a program
_WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)
_loading = threading.Lock()  # a PIL image that was opened and not yet read cannot serve two threads


@dataclass(frozen=True)
class Opener:
    """Opens sources. It fetches a web address only with `fetch_urls`."""

    max_pixels: int = MAX_PIXELS
    fetch_urls: bool = False

    def open(self, source: object) -> tuple["Image", bytes]:
        """The image, upright and in RGB, and the digest of what is stored."""
        try:
            from PIL import Image, UnidentifiedImageError
        except ImportError:
            raise InputError("an image needs pillow. Run: pip install 'abreast[images]'") from None
        try:
            if is_pil(source):
                self._check_size(source, source)
                stored = digest(source)  # which also loads it
                return _as_it_looks(source), stored
            data = self._read(source)
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if _has_plugin(name)])
            self._check_size(source, image)
            return _as_it_looks(image), digest(data)
        except InputError:
            raise
        except FileNotFoundError:
            raise InputError(f"there is no file {describe(source)}. Mend the path, or remove the row.") from None
        except Image.DecompressionBombError as error:
            raise InputError(f"{describe(source)} is too large. {error} Make it smaller.") from None
        except UnidentifiedImageError:
            raise InputError(f"{describe(source)} is no image in {', '.join(_FORMATS)}. Convert it.") from None
        except (OSError, ValueError, SyntaxError, EOFError) as error:  # pillow's plugins raise all of these
            raise InputError(f"{describe(source)} cannot be read ({error}). Replace it, or remove the row.") from None

    def _check_size(self, source: object, image: "Image") -> None:
        width, height = image.size
        if not 0 < width * height <= self.max_pixels:
            raise InputError(
                f"{describe(source)} has {width:,} x {height:,} pixels, and max_image_pixels is {self.max_pixels:,}. "
                "Resize it, or raise that."
            )

    def _read(self, source: object) -> bytes:
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path")
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"{abbreviate(source)} is no image. Give a path, bytes, a data: URL or a PIL image.")
        name = os.fspath(source)
        if name.startswith("data:"):
            return base64.b64decode(name.partition(";base64,")[2])
        if _WEB_ADDRESS.match(name):
            return self._fetch(name)
        path = Path(unquote(urlsplit(name).path) if name.startswith("file://") else name)
        size = path.stat().st_size
        if not path.is_file() or size > _MAX_BYTES:  # reading a pipe or a device might never end
            raise InputError(f"{describe(source)} is not a plain file of at most {_MAX_BYTES >> 20} MiB.")
        return path.read_bytes()

    def _fetch(self, url: str) -> bytes:
        if not self.fetch_urls:
            raise InputError(f"{describe(url)} is a web address. Download it, or set fetch_image_urls.")
        import httpx2

        data = bytearray()
        try:
            with httpx2.stream("GET", url, timeout=_FETCH_TIMEOUT, follow_redirects=True) as response:
                for chunk in response.raise_for_status().iter_bytes():
                    data += chunk
                    if len(data) > _MAX_BYTES:
                        raise OSError(f"it has over {_MAX_BYTES >> 20} MiB")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise OSError(str(error).partition("\n")[0]) from None
        return bytes(data)


def is_pil(value: object) -> "TypeGuard[Image]":
    return hasattr(type(value), "getbands")  # without importing pillow


def is_path(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and not source.startswith(("data:", "file://")) and not _WEB_ADDRESS.match(source)


def digest(stored: "Image | bytes") -> bytes:
    if isinstance(stored, bytes):
        return hashlib.blake2b(stored, digest_size=16).digest()
    with _loading:
        details = [stored.info.get(name) for name in ("transparency", "exif", "icc_profile")]
        return digest(repr([stored.mode, stored.size, stored.getpalette(), details]).encode() + stored.tobytes())


def describe(source: object) -> str:
    """How a message names a source."""
    if isinstance(source, Mapping):
        source = source.get("path")
    if isinstance(source, str | os.PathLike) and not str(source).startswith("data:"):
        return f"{os.fspath(source)!r:.300}"
    return "the image"


def thumbnail(source: object) -> str | None:
    """A small JPEG as a `data:` URL. None if the image is not at hand, as one on the web is not."""
    with suppress(InputError):
        image, _ = Opener(max_pixels=sys.maxsize).open(source)
        image.thumbnail(_THUMBNAIL_SIZE)
        return data_url(image, "JPEG")
    return None


def data_url(image: "Image", kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(encode(image, kind)).decode()}"


def encode(image: "Image", kind: str = "PNG") -> bytes:
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def _has_plugin(name: str) -> bool:
    from PIL import Image

    Image.init()
    return name in Image.OPEN


def _as_it_looks(image: "Image") -> "Image":
    """Turned as its EXIF data says, in 8-bit sRGB, and on white where it is transparent. Of an animation, frame 1."""
    from PIL import Image, ImageCms, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        return Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) / 257).round().astype(np.uint8)).convert("RGB")
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # a viewer, too, passes over a profile that is broken
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
