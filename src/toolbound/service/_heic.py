"""Phones take photographs as HEIC, which the API cannot read."""

import base64
from contextlib import suppress

_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")


def refuse_heic(media_type: object, encoded: object) -> None:
    """Raise `ValueError` for a HEIC picture. Browsers often give it another type, so its base64 is looked at too."""
    start = b""
    with suppress(ValueError):
        start = base64.b64decode(encoded[:16]) if isinstance(encoded, str) else b""
    if start[4:] in _BRANDS or (isinstance(media_type, str) and media_type.startswith(("image/heic", "image/heif"))):
        raise ValueError("a HEIC photograph cannot be read. Convert it to JPEG, or send a screenshot of it")
