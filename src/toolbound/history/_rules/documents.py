"""The rules for documents that travel inside the request."""

import base64
import codecs
from collections.abc import Iterator

from toolbound._core.blocks import text_block
from toolbound._core.values import Json
from toolbound.history._findings import Fault, Fix, Path, put, quote
from toolbound.history._rules.foreign import split_data_url
from toolbound.history._rules.images import image_type
from toolbound.history._values import wrong_type

_PDF, _TEXT = "application/pdf", "text/plain"
# Readers look for a PDF's header in its first 1,024 bytes, so a large file need not be decoded.
_HEAD_CHARACTERS = 2048
_UNREADABLE = "the API cannot read it, since it is not a PDF, an image or text saved as UTF-8"


def document_faults(block: Json, path: Path) -> Iterator[Fault]:
    source = block["source"]
    if source.get("type") not in ("base64", "text"):
        return
    label, data = source.get("media_type"), source.get("data")
    label_at, data_at = (*path, "source", "media_type"), (*path, "source", "data")
    wanted = _TEXT if source["type"] == "text" else _PDF
    if type(data) is not str:
        yield wrong_type(data_at, data, "string")
    elif wanted == _PDF and data.startswith("data:") and (parts := split_data_url(data)):
        fix = put(data_at, parts[1], "Removed the `data:` prefix.")
        yield Fault("document_data", data_at, "The document is a `data:` URL.", fix)
    elif label != wanted:
        cause = f"A `{source['type']}` document must be {wanted}, and this is labelled {quote(label)}."
        yield Fault("document_media_type", label_at, cause, _as_what_it_is(block, path), wanted)
    elif wanted == _PDF and not _is_pdf(data):
        yield Fault("document_data", data_at, "The data is not a PDF in base64.", _as_what_it_is(block, path))


def _is_pdf(encoded: str) -> bool:
    head = "".join(encoded[:_HEAD_CHARACTERS].split())
    return b"%PDF" in (_decoded(head[: len(head) // 4 * 4]) or b"")


def _decoded(encoded: str) -> bytes | None:
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return None


def _as_what_it_is(block: Json, path: Path) -> Fix:
    """Convert a mislabelled document to what it really is: a PDF, text or an image. Anything else becomes a note."""
    source, at = block["source"], (*path, "source")
    if _is_pdf(source["data"]):
        return put(at, source | {"type": "base64", "media_type": _PDF}, f"Labelled it {_PDF}.")
    if source["type"] == "text":
        return put((*at, "media_type"), _TEXT, f"Labelled it {_TEXT}.")
    data = _decoded(source["data"])
    if data and (media_type := image_type(data)):
        return put(path, {"type": "image", "source": source | {"media_type": media_type}}, "Made it an image.")
    if data is None:
        text = source["data"] if str(source.get("media_type")).startswith("text/") else ""
    else:
        text = _as_text(data)
    if text.strip():
        return put(at, {"type": "text", "media_type": _TEXT, "data": text}, "Made it a text document.")
    name = f" {quote(block['title'])}" if block.get("title") else ""
    note = f"[The document{name}, labelled {quote(source.get('media_type'))}, was removed: {_UNREADABLE}.]"
    return put(path, text_block(note), "Replaced the document with a note.")


def _as_text(data: bytes) -> str:
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return ""
    return "" if "\0" in text else text
