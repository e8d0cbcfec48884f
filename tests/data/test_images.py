"""Images in rows: as people store them, where they go in the text, and what is refused."""

import base64
import functools
import http.server
import pickle
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from abreast import InputError
from abreast.data import pixels
from abreast.data.image_reader import ImageReader
from abreast.data.images import Layout, Picture, find_pictures, token_ids
from abreast.data.sample import Sample, common_length
from abreast.data.sft import SFTPreprocessor
from abreast.data.tokenizer import Encoder
from abreast.loader import Order, create_loader
from tests import tiny, vision

PNG = pixels.encode(vision.picture(0))
ANSWER = tiny.turn("assistant", "a cat")


def load(rows, opener=None, **options):
    tokenizer = vision.tokenizer("qwen3_vl")
    tokenizer.abreast_images = ImageReader(lambda: vision.processor("qwen3_vl"), opener or pixels.Opener())
    return create_loader("data", rows, SFTPreprocessor(Encoder(tokenizer), 999, **options))


def asked(*parts):
    return {"messages": [*tiny.turn("user", [*parts, {"type": "text", "text": "what"}]), *ANSWER]}


def test_every_notation_gives_the_processors_tokens():
    Path("a.png").write_bytes(PNG)
    encoded, plain = base64.b64encode(PNG).decode(), tiny.turn("user", "what") + ANSWER
    rows = [
        {"messages": plain, "image": vision.picture(0)},
        {"messages": plain, "images": [{"bytes": PNG, "path": None}]},
        {
            "conversations": [{"from": "human", "value": "<image>what"}, {"from": "gpt", "value": "a cat"}],
            "image": "a.png",
        },
        {**asked({"type": "image", "text": None}), "images": [PNG]},
        asked({"type": "image", "path": "a.png"}),
        asked({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        asked({"type": "image", "source": {"type": "base64", "data": encoded}}),
    ]
    expected = vision.inputs("qwen3_vl", asked({"type": "image"})["messages"], [vision.picture(0)])["input_ids"][0]
    loader = load(rows)
    for (sample,) in loader.items:
        assert token_ids(sample.tokens).tolist() == expected.tolist()
        assert not {vision.IMAGE, vision.BOI, vision.EOI} & set(sample.targets) and sample.targets.min() >= 0
    assert len(loader.items) == len(rows)


def test_neither_truncation_nor_a_shared_prefix_ends_inside_an_image():
    picture = Picture.of(b"a", (1, 1), Layout((7,) * 5))
    tokens = np.concatenate([[1, 2], picture.run, [3, 4]])
    sample = Sample.of(tokens, np.ones(9, bool))
    assert [len(sample.truncate(length)) for length in range(2, 9)] == [2, 2, 2, 2, 2, 7, 8]
    assert [len(sample.truncate(length, keep_end=True)) for length in range(2, 9)] == [2, 2, 2, 2, 2, 7, 8]
    same_head = np.where(tokens == picture.key[1], picture.key[1] - 2, tokens)
    assert common_length(tokens, same_head) == 2


def test_pixels_do_not_travel_and_a_data_set_is_not_decoded(monkeypatch):
    rows = datasets.Dataset.from_list([{"text": "<image>a cat", "images": [vision.picture(0, (256, 256))]}])
    monkeypatch.setattr(datasets.Image, "decode_example", None)
    loader = load(rows)
    ((_, picture),) = find_pictures(loader.items[0][0].tokens)
    assert len(pickle.dumps(picture)) < 400 < len(picture.source["bytes"])
    assert rows.features["images"].feature.decode


def test_a_stream_holds_only_its_batchs_images():
    batch = load(iter(vision.rows([1, 1, 2]))).batch(Order(2), 0, 0)
    assert [picture for (sample,) in batch.items for _, picture in find_pictures(sample.tokens)] == [*batch.pictures]


def test_other_pixels_give_another_fingerprint():
    assert len({load([{"text": "<image>a", "image": vision.picture(seed)}]).fingerprint for seed in (0, 0, 3)}) == 2


def photos():
    """Each looks grey on its left and white on its right."""
    grey = np.repeat(np.repeat([[128, 255]], 16, 0), 16, 1).astype(np.uint8)
    upright, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    clear = Image.merge("LA", [Image.fromarray(grey * (grey < 255)), Image.fromarray((grey < 255) * np.uint8(255))])
    yield pytest.param(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", {"exif": exif}, id="exif")
    yield pytest.param(upright.convert("CMYK"), "JPEG", {}, id="cmyk")
    yield pytest.param(clear, "PNG", {}, id="alpha")
    yield pytest.param(Image.fromarray(grey * (grey < 255)).convert("P"), "PNG", {"transparency": 0}, id="palette")
    yield pytest.param(Image.fromarray(grey.astype(np.uint16) * 257), "PNG", {}, id="16-bit")
    yield pytest.param(clear.convert("RGBA"), "WEBP", {"lossless": True}, id="webp")


@pytest.mark.parametrize(("image", "kind", "options"), list(photos()))
def test_a_photo_comes_out_as_it_looks(image, kind, options):
    image.save("photo", kind, **options)
    for source in ("photo", Image.open("photo")):
        seen = np.asarray(pixels.Opener().open(source)[0], int)
        assert seen.shape == (16, 32, 3)
        assert abs(seen[:, :12] - 128).max() < 4 and seen[:, 20:].min() > 251


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "<image>a", "image": "cut.png"}, r"field 'image': 'cut.png' cannot be read"),
        ({"text": "<image>a", "image": b"text"}, "is no image in JPEG"),
        ({"text": "<image>a", "image": "."}, "is not a plain file"),
        ({"text": "<image>a", "image": vision.picture(2)}, "32 x 32 pixels, and max_image_pixels is 1,000"),
        ({"text": "<image><image>a", "image": "a.png"}, "places for 2 images, but the row has 1, 'a.png'"),
        ({"text": "<image>a", "images": []}, "places for 1 image, but the row has 0"),
        ({"messages": tiny.turn("user", "a") + tiny.turn("assistant", "<image>"), "image": PNG}, "assistant's turn"),
        ({"input_ids": [5, 6], "image": PNG}, "an image is in no text that is read"),
        ({"text": "a", "videos": ["a.mp4"]}, "field 'videos' is refused"),
        (asked({"type": "input_audio", "input_audio": {}}), "not text but input_audio"),
    ],
)
def test_a_bad_row_is_named(row, message):
    Path("a.png").write_bytes(PNG)
    Path("cut.png").write_bytes(PNG[:200])
    with pytest.raises(InputError, match=f"data, row 0: .*{message}"):
        load([row], pixels.Opener(max_pixels=1000))


def test_a_file_that_changes_is_noticed():
    Path("a.png").write_bytes(PNG)
    reader = ImageReader(lambda: vision.processor("qwen3_vl"), pixels.Opener())
    picture = reader.read("a.png")
    vision.picture(3).save("a.png")
    with pytest.raises(InputError, match=r"'a\.png' has changed"):
        reader.inputs(picture)


def test_a_web_address_is_fetched_only_when_asked(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("a.png").write_bytes(PNG)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        with pytest.raises(InputError, match="set fetch_image_urls"):
            pixels.Opener().open(url)
        assert pixels.Opener(fetch_urls=True).open(url)[1] == pixels.digest(PNG)
        with pytest.raises(InputError, match="404"):
            pixels.Opener(fetch_urls=True).open(url + "x")
        server.shutdown()
