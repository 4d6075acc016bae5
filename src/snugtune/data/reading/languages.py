"""Language codes and names, for the task prefix of translation pairs."""

import re
from itertools import pairwise

_CODES_AND_NAMES = """
af Afrikaans am Amharic ar Arabic az Azerbaijani be Belarusian bg Bulgarian bn Bengali ca Catalan cs Czech
cy Welsh da Danish de German el Greek en English eo Esperanto es Spanish et Estonian eu Basque fa Persian
fi Finnish fr French ga Irish gl Galician gu Gujarati ha Hausa he Hebrew hi Hindi hr Croatian hu Hungarian
hy Armenian id Indonesian is Icelandic it Italian ja Japanese ka Georgian kk Kazakh km Khmer kn Kannada
ko Korean la Latin lt Lithuanian lv Latvian mk Macedonian ml Malayalam mn Mongolian mr Marathi ms Malay
mt Maltese my Burmese ne Nepali nl Dutch no Norwegian pa Punjabi pl Polish ps Pashto pt Portuguese
ro Romanian ru Russian si Sinhala sk Slovak sl Slovenian sq Albanian sr Serbian sv Swedish sw Swahili
ta Tamil te Telugu th Thai tl Tagalog tr Turkish uk Ukrainian ur Urdu uz Uzbek vi Vietnamese xh Xhosa
yo Yoruba zh Chinese zu Zulu
"""
_BY_CODE = dict(re.findall(r"(\w+) (\w+)", _CODES_AND_NAMES))
_BY_NAME = {name.lower(): name for name in _BY_CODE.values()}


def language(name: str) -> str | None:
    """The English name for "ro", "pt-BR" or "romanian"."""
    name = re.sub(r"[-_]([A-Z]{2}|[A-Z][a-z]{3})$", "", name.strip()).lower()
    return _BY_CODE.get(name) or _BY_NAME.get(name)


def languages_in(name: str) -> tuple[str, str] | None:
    """The direction in a name such as "wmt_en_ro". One side must be English, as many codes are words too."""
    for source, target in pairwise(re.findall(r"[a-z]+", name.lower())):
        if source != target and "en" in (source, target) and source in _BY_CODE and target in _BY_CODE:
            return source, target
    return None


def task_prefix(source: str, target: str) -> str:
    return f"translate {language(source) or source} to {language(target) or target}: "
