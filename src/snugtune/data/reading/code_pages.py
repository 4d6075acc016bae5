"""Guess the code page of text that is not Unicode.

Statistical detectors go wrong on the few accents of an ordinary Western spreadsheet, so each page is first
scored by how well its reading fits the letters of one language.
"""

import re
from collections.abc import Callable
from itertools import pairwise

_WESTERN = ["àâçéèêëîïôùûüœ", "äöüßé", "áéíóúñü", "áàâãçéêíóôõú", "àèéìòù", "åäöæøé", "áéíóúýþæöð"]
# Earlier pages win ties.
_LATIN = {
    "cp1252": _WESTERN,
    "cp1250": ["ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "áéíóöőúüű", "ăâîşţ", "čćđšž"],
    "cp1254": ["çğıİöşüâ"],
    "mac_roman": _WESTERN,
    "cp1257": ["ąčęėįšųūž", "āčēģīķļņšūž"],
}
# The commonest letters of each script, which make up about four fifths of its text.
_OTHER_SCRIPTS = {
    "cp1251": "оеаинтсрвлкмдпуі",
    "cp1253": "αοιετσνηυρπκμλςάέίό",
    "cp1255": "יוהלמארתבשנעםד",
    "cp1256": "اليمونرتبةعدهس",
    "cp874": "านรอกเงมยลวดทสต่้ัีิ",
}
# The two-byte codes that hold each page's punctuation, syllables and everyday ideographs.
_DOUBLE_BYTE = {
    "cp949": [(0xA1A1, 0xA3FE), (0xB0A1, 0xC8FE)],
    "gb18030": [(0xA1A1, 0xA3FE), (0xB0A1, 0xD7FE)],
    "cp932": [(0x8140, 0x8396), (0x889F, 0x9872)],
    "cp950": [(0xA140, 0xC67E)],
}
_PUNCTUATION = "‘’“”„–—…«»€£¥°§©®™·•×±µ¿¡ºª²³½¼№\xa0"
_ODD_IN_LATIN = re.compile(r"[^\W\x00-\x7f]{5,}|(?<=[A-Za-z])[£¥§©¿¡º³¼½±„«](?=[A-Za-z])|(?<=[a-z])[À-Þ]")
_BESIDE_ASCII_LETTER = re.compile(r"(?<=[A-Za-z])[^\W\x00-\x7f]|[^\W\x00-\x7f](?=[A-Za-z])")


def guess_code_page(sample: bytes) -> str:
    scores = {page: _score(sample, page) for page in (*_LATIN, *_DOUBLE_BYTE, *_OTHER_SCRIPTS)}
    # Western text quotes foreign names, so another page must be clearly better.
    scores["cp1252"] += 0.08
    best = max(scores, key=lambda page: scores[page])
    if scores[best] >= 0.6:
        return best
    from charset_normalizer import from_bytes

    match = from_bytes(sample, cp_isolation=[*scores, "koi8_r", "cp866", "euc_jp"]).best()
    return match.encoding if match and match.coherence > 0.2 else best


def _score(sample: bytes, page: str) -> float:
    """About the share of the characters beyond ASCII that are plausible."""
    try:
        text = sample.decode(page)
    except UnicodeDecodeError:
        return -1
    wide = [character for character in text if not character.isascii()]

    def share(fits: Callable[[str], bool]) -> float:
        return sum(character in _PUNCTUATION or fits(character) for character in wide) / len(wide)

    if page in _LATIN:
        fit = max(share((letters + letters.upper()).__contains__) for letters in _LATIN[page])
        western = "".join(_WESTERN) + "".join(_WESTERN).upper()
        fit = max(fit, 0.8 * share(western.__contains__)) if page == "cp1252" else fit
        return fit - sum(map(len, _ODD_IN_LATIN.findall(text))) / len(wide)
    mixed = len(_BESIDE_ASCII_LETTER.findall(text)) / len(wide)
    if page in _OTHER_SCRIPTS:
        erratic_case = sum(a.islower() and b.isupper() for a, b in pairwise(text))
        common = share(lambda character: character.lower() in _OTHER_SCRIPTS[page])
        return min(1.0, common / 0.75) - mixed - erratic_case / len(wide)
    return 0.99 * share(lambda character: _is_everyday(character, page)) - mixed / 2


def _is_everyday(character: str, page: str) -> bool:
    code = int.from_bytes(character.encode(page, "replace"))
    if page in ("cp949", "gb18030") and code & 0xFF < 0xA1:
        return False
    return any(low <= code <= high for low, high in _DOUBLE_BYTE[page])
