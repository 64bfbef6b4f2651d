"""Images and documents that pass a limit, with Pillow and without."""

import base64
import copy
import io
import subprocess
import sys

import PIL.Image
import pytest
from pictures import blocks_in, hide_pillow, image, pdf, png, shot, shots
from support import IMAGE, MODEL, assistant, errors, text, user

from toolbound import tool
from toolbound.history import check, repair
from toolbound.history._repairs.media import fit_media, shed_media
from toolbound.testing import call

WIDE = image(png(2560, 10))
TALL = image(png(10, 8001))
HEAVY = image(png(1750, 1750, noise=True))
MB = 10**6


@pytest.fixture
def no_pillow(monkeypatch):
    hide_pillow(monkeypatch)


@pytest.fixture(params=[True, False], ids=["pillow", "no pillow"])
def pillow(request, monkeypatch):
    if not request.param:
        hide_pillow(monkeypatch)
    return request.param


def opened(block):
    picture = PIL.Image.open(io.BytesIO(base64.b64decode(block["source"]["data"])))
    assert picture.get_format_mimetype() == block["source"]["media_type"]
    return picture


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return image(base64.b64encode(file.getvalue()).decode(), f"image/{kind.lower()}")


def fitted(block):
    return fit_media([user(block)], MODEL)[0]["content"][0]


def held(messages):
    return sum(len(b["source"]["data"]) for kind in ("image", "document") for b in blocks_in(messages, kind))


def found(messages, **options):
    return [(finding.code, finding.severity) for finding in check(messages, **options)]


@pytest.mark.parametrize(
    "blocks",
    [[], [image(png(8000, 1))], [WIDE] * 20, [image(png(2000, 1))] * 21, [IMAGE] * 600, [pdf(33 * MB)]],
    ids=["none", "8000 pixels", "20 large", "21 of 2000 pixels", "600", "a large PDF"],
)
def test_a_history_at_a_limit_is_left_alone(blocks):
    assert (fit_media(shots(*blocks), MODEL), errors(shots(*blocks), model=MODEL)) == (None, [])


def test_a_history_that_fits_is_judged_from_headers_without_pillow(monkeypatch):
    messages, lengths, decode = shots(image(png(900, 900, noise=True))), [], base64.b64decode
    monkeypatch.setattr(base64, "b64decode", lambda data: lengths.append(len(data)) or decode(data))
    assert (fit_media(messages, MODEL), max(lengths)) == (None, 256)
    code = f"from toolbound.history._repairs.media import *; fit_media({shots(WIDE)}, None); import sys; print('PIL' in sys.modules)"  # noqa: E501
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("block", "code"), [(TALL, "image_too_large"), (HEAVY, "image_too_heavy")], ids=["tall", "heavy"]
)
def test_one_large_image_is_scaled_or_noted_within_its_result(pillow, block, code):
    messages = shots(IMAGE, block, IMAGE)
    before = copy.deepcopy(messages)
    after = fit_media(messages, MODEL)
    assert found(messages) == [(code, "error")]
    assert (messages, found(after), after) == (before, [], repair(messages).value)
    assert [old is new for old, new in zip(messages, after, strict=True)] == [n != 4 for n in range(7)]
    label, stand_in = after[4]["content"][0]["content"]
    assert (label, stand_in["type"]) == (text("Screen 1"), "image" if pillow else "text")
    assert min(opened(stand_in).size) >= 10 if pillow else "pixels was removed" in stand_in["text"]


def test_what_only_the_clouds_refuse_is_a_warning_and_is_kept():
    messages = shots(image(png(1300, 1300, noise=True)), pdf(30 * MB))
    assert sorted(found(messages)) == [("image_too_heavy", "warning"), ("request_too_large", "warning")]
    assert repair(messages).changes == []


def test_repair_gives_up_the_oldest_of_21_large_images(pillow):
    messages = shots(*[WIDE] * 21)
    assert [(f.code, f.path) for f in check(messages)] == [("many_large_images", "messages.2.content.0.content.1")]
    repaired = repair(messages).value
    assert (repaired[3:], len(blocks_in(repaired, "image"))) == (messages[3:], 20)


def test_repair_scales_rather_than_lose_images_that_the_model_has_not_seen():
    repaired = repair([user(*[WIDE] * 21)]).value
    assert [opened(block).width for block in blocks_in(repaired, "image")] == [2000] * 21


def test_one_old_large_image_gives_way_to_many_small_ones(pillow):
    after = fit_media(shots(IMAGE, WIDE, *[IMAGE] * 30), MODEL)
    assert (len(blocks_in(after, "image")), errors(after)) == (32 if pillow else 31, [])


def test_a_new_large_image_outlives_many_small_ones(no_pillow):
    assert blocks_in(fit_media(shots(*[IMAGE] * 40, WIDE), MODEL), "image") == [*[IMAGE] * 14, WIDE]


@pytest.mark.parametrize(
    ("block", "model", "rounds", "most_rewrites"),
    [(WIDE, MODEL, 40, 4), (IMAGE, "claude-haiku-4-5", 140, 2)],
    ids=["large", "many"],
)
@pytest.mark.one_in(4)
def test_a_growing_history_is_seldom_rewritten_and_keeps_its_newest_image(pillow, block, model, rounds, most_rewrites):
    messages, rewrites = shots(), 0
    for n in range(rounds):
        grown = [*messages, *shot(n, block)]
        after = fit_media(grown, model) or grown
        rewrites += after[: len(messages)] != messages
        messages = after
        assert (errors(messages, model=model), len(blocks_in(messages[-1], "image"))) == ([], 1)
    assert 1 <= rewrites <= most_rewrites


def test_no_slack_is_made_with_images_that_the_model_has_not_seen():
    linked = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    messages = [user(*[linked] * 103)]
    assert found(messages, model="claude-haiku-4-5") == [("too_many_images", "error")]
    content = fit_media(messages, "claude-haiku-4-5")[0]["content"]
    assert [block["type"] for block in content] == ["text"] * 3 + ["image"] * 100


def test_a_request_that_is_too_large_loses_its_oldest_documents():
    messages = shots(*[pdf(20 * MB)] * 7)
    assert found(messages) == [("request_too_large", "error")]
    assert [len(blocks_in(m, "document")) for m in repair(messages).value[2::2]] == [0, 1, 1, 1, 1, 1, 1]
    assert [len(blocks_in(m, "document")) for m in fit_media(messages, MODEL)[2::2]] == [0, 0, 0, 1, 1, 1, 1]


def test_images_inside_a_document_count_and_a_cache_marker_stays(no_pillow):
    mark = {"cache_control": {"type": "ephemeral"}}
    document = {"type": "document", "source": {"type": "content", "content": [text("A chart."), TALL]}}
    inner, outer = fit_media([user(document, TALL | mark)], MODEL)[0]["content"]
    assert outer == inner["source"]["content"][1] | mark
    assert outer["text"] == "[An image of 10 x 8001 pixels was removed: it is too large for the API.]"


def test_a_photograph_is_turned_as_its_exif_says():
    picture, exif = PIL.Image.new("RGB", (8100, 100), "blue"), PIL.Image.Exif()
    picture.paste("red", (0, 0, 4000, 100))
    exif[0x0112] = 6
    scaled = opened(fitted(saved(picture, "JPEG", exif=exif, icc_profile=bytes(200_000))))
    assert (scaled.format, scaled.size, dict(scaled.getexif())) == ("JPEG", (99, 8000), {})
    assert scaled.getpixel((50, 10))[0] > 200


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (0, 0, 0, 0)),
        ("P", 0, "GIF", {"transparency": 0}, (0, 0, 0, 0)),
        ("1", 1, "PNG", {}, (255, 255, 255, 255)),
        ("I;16", 0x8000, "PNG", {}, (128, 128, 128, 255)),
        ("CMYK", (0, 0, 0, 0), "JPEG", {}, (255, 255, 255, 255)),
        ("RGB", "red", "WEBP", {"lossless": True}, (255, 0, 0, 255)),
        ("RGB", "red", "GIF", {"save_all": True, "append_images": [PIL.Image.new("RGB", (8100, 9))]}, (255, 0, 0, 255)),
    ],
    ids=["alpha", "transparent palette", "one bit", "16 bits", "CMYK", "WebP", "animation"],
)
def test_scaling_keeps_what_an_image_shows(mode, colour, kind, options, expected):
    scaled = opened(fitted(saved(PIL.Image.new(mode, (8100, 9), colour), kind, **options)))
    assert (scaled.width, scaled.convert("RGBA").getpixel((5, 5))) == (8000, expected)


def test_transparency_becomes_white_when_only_a_jpeg_fits():
    picture = opened(HEAVY).convert("RGBA")
    picture.paste((0, 0, 0, 0), (0, 0, 200, 200))
    scaled = opened(fitted(saved(picture, "PNG", compress_level=0)))
    assert (scaled.format, scaled.getpixel((20, 20))) == ("JPEG", (255, 255, 255))


def test_base64_in_lines_is_measured_too():
    lines = base64.encodebytes(base64.b64decode(TALL["source"]["data"])).decode()
    assert opened(fitted(image(lines))).height == 8000


def test_a_decompression_bomb_is_never_opened(monkeypatch):
    opens = []
    monkeypatch.setattr(PIL.Image, "open", lambda *args, **options: opens.append(args))
    note = fitted(image(png(1, 1, claims=(60_000, 60_000))))
    assert ("60000 x 60000" in note["text"], opens) == (True, [])


@pytest.mark.parametrize("data", [png(10, 8001, noise=True)[:4000], "A" * (11 * MB)], ids=["cut", "no image"])
def test_a_large_image_that_cannot_be_read_becomes_a_note(data):
    assert "too large" in fitted(image(data))["text"]


def test_shedding_halves_the_bytes_oldest_first_until_none_are_left(pillow):
    messages = shots(*[image(png(300, 300, noise=True))] * 6)
    first = shed_media(messages)
    assert 0.4 < held(first) / held(messages) <= 0.5
    assert (first[-1] is messages[-1], first[2] != messages[2], first == shed_media(messages)) == (True,) * 3
    assert len(blocks_in(first, "image")) == (6 if pillow else 3)
    while shed := shed_media(messages):
        assert (held(shed) < held(messages), errors(shed)) == (True, [])
        messages = shed
    assert held(messages) == 0


def test_shedding_spares_the_newest_unless_it_is_nearly_everything():
    assert blocks_in(shed_media(shots(pdf(4000), pdf(5000))), "document") == [pdf(5000)]
    assert blocks_in(shed_media(shots(pdf(100), pdf(5000))), "document") == [pdf(100)]


def test_a_fetched_pdf_gives_way_to_a_document():
    page = {"type": "web_fetch_result", "url": "https://example.com", "content": pdf()}
    fetched = {"type": "web_fetch_tool_result", "tool_use_id": "srvtoolu_1", "content": page}
    [document] = blocks_in(shed_media([user("Read."), assistant(fetched)]), "document")
    assert document["source"]["data"] == "[A document was removed: the request was too large.]"


def test_the_loop_sends_a_large_result_and_a_large_prompt_scaled(one, pillow):
    @tool(effect="read")
    def scan() -> bytes:
        """Scan a page."""
        return base64.b64decode(HEAVY["source"]["data"])

    one.fake.add(call("scan"), "Done.")
    run = one.ask(one.agent(tools=[scan]), [TALL, text("Scan it.")])
    sent = blocks_in(one.fake.requests[-1]["messages"], "image")
    assert run.status == "answered"
    assert [opened(block).size for block in sent] == ([(10, 8000), (1750, 1750)] if pillow else [])
