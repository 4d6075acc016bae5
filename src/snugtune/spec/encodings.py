"""Bytes to text, for data files, job files and piped prompts alike."""

from snugtune.spec.errors import InputError


def encoding_of(sample: bytes, name: object, fix: str, is_typed: bool = False) -> str:
    """Excel on a Mac saves in Mac Roman. That is ruled out for text that `is_typed` in an editor or a terminal."""
    # UTF-8 is recognized without chardet, which keeps 33 MiB of models and misreads a whole file for one stray byte.
    text = sample.decode("utf-8", "replace")
    if "\0" not in text and 4 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    from chardet import EncodingEra, detect

    eras = EncodingEra.MODERN_WEB if is_typed else EncodingEra.MODERN_WEB | EncodingEra.LEGACY_MAC
    found = detect(sample, encoding_era=eras, max_bytes=len(sample), prefer_superset=True, compat_names=False)
    if found["encoding"] is None:
        raise InputError(f"{name} holds binary data, not text.", fix)
    return found["encoding"]


def decoded(content: bytes, name: object, fix: str, encoding: str | None = None) -> str:
    encoding = encoding or encoding_of(content, name, fix, is_typed=True)
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{name} is not {encoding} text throughout.", fix) from error


def known_encoding(name: str) -> str:
    """For a setting's validator."""
    try:
        b"\0\0\0\0".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError(
            f"there is no encoding {name[:40]!r}; name one such as utf-8, cp1252 or shift_jis"
        ) from None
    return name
