"""A prompt with images, as a vLLM server takes it: a placeholder for each, which the server expands, and the pixels."""

from abreast.data import pixels
from abreast.data.image_reader import ImageReader
from abreast.data.images import Picture, find_pictures
from abreast.rollout.sampling import Sequence


class ImagePrompts:
    """For one batch. It encodes each image once, however many completions and turns have it."""

    def __init__(self, reader: ImageReader, weight_version: str) -> None:
        self._reader, self._weight_version = reader, weight_version
        self._parts: dict[Picture, dict[str, str]] = {}

    def request(self, sequence: Sequence) -> dict[str, object]:
        tokens = sequence.all_tokens
        return {
            "token_ids": self._reader.with_placeholders(tokens),
            "content_parts": [self._part(picture) for _, picture in find_pictures(tokens)],
        }

    def _part(self, picture: Picture) -> dict[str, str]:
        if picture not in self._parts:
            # Decoded pixels, since the server turns and converts a file in its own way. It caches an image's features
            # by `uuid`, and those that an older tower computed must not serve.
            url = pixels.data_url(self._reader.reopen(picture), "PNG")
            uuid = f"{picture.digest.hex()}-{self._weight_version}"
            self._parts[picture] = {"type": "image_url", "url": url, "uuid": uuid}
        return self._parts[picture]
