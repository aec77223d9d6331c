"""Text, as the editors and shells of any system save it."""

import codecs


def decode(contents: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 if a byte order mark says so, without the mark."""
    is_utf16 = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return contents.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
