"""The card that the user's files name, for when --gpu names none."""

import re
from typing import NamedTuple

from snugtune.doctor.reading.files import Material
from snugtune.doctor.values import Passage, Place
from snugtune.machine.catalogue import catalogue
from snugtune.spec.hardware import Gpu

_COUNT_BEFORE = re.compile(r"(?<![\w.])([1-9]\d?) ?[x×*] ?(?:nvidia |tesla |geforce )*$", re.IGNORECASE)
_COUNT_AFTER = re.compile(r"(?: ?[x×] ?|:)([1-9]\d?)(?![\d.]| ?G)", re.IGNORECASE)
_GIB = r"(?<![\w.])(\d{1,3}) ?Gi?B?\b(?! ?(?:of )?(?:system |host |CPU )?RAM)"
_SIZE_AFTER = re.compile(
    rf"(?i)(?:[ ,(-]|SXM\d?|PCIe|Ti|Super|Laptop|GPUs?|cards?|with|which|has){{0,8}}{_GIB}"
)
_SIZE_BEFORE = re.compile(rf"(?i){_GIB} (?:nvidia |tesla |geforce )*$")
# Not just any size, since a post also says how much memory a run takes.
_SIZE_ALONE = re.compile(
    r"(?i)capac\w{2,3} of (\d{1,3}\.\d+) GiB|(\d{1,3}\.\d+) GiB total capacity"
    rf"|\b(?:has|have|with|an?|my|got)(?: only| just)? {_GIB} (?:of )?(?:VRAM|GPU|video|graphics|card)"
    rf"|\b(?:(?:[RG]TX|A)?\d{{4}}|GPU:|VRAM:|(?:card|GPU) has)(?:[ ,(]|Ti|Super|Laptop|with|only){{1,6}}{_GIB}"
)
_SEARCHED_CHARACTERS = 2**20


class Mention(NamedTuple):
    gpu: Gpu
    cards: int | None
    place: Place
    # A comment may speak of a card that the script does not run on, as in "use bf16 on an A100".
    is_sure: bool
    gib: float | None = None
    is_size_known: bool = False


def mentioned_card(material: Material) -> Mention | None:
    cards = catalogue()
    sizes = ((each, _SIZE_ALONE.search(each.text[:_SEARCHED_CHARACTERS])) for each in material.text)
    gib, place = next(
        ((float(m[m.lastindex or 0]), each.at_offset(m.start())) for each, m in sizes if m), (0, None)
    )
    for passages, is_sure in ((material.text, True), ([code.passage for code in material.code], False)):
        found = [each for passage in passages for each in _mentions(passage, cards, is_sure)]
        if len({each.gpu.name for each in found}) == 1:
            best = max(found, key=lambda each: each.cards or 0)
            gib = next((each.gib for each in found if each.gib), gib)
            kin = [gpu for gpu in cards if _family(gpu) == _family(best.gpu)]
            if gib:
                return _sized(best, kin, gib)
            return best._replace(gpu=kin[0], is_size_known=is_sure and len(kin) == 1)
    # A log's exact size tells the card. For a round one, a recent card is the likelier.
    likely = [gpu for gpu in cards if gib % 1 or gpu.capability >= 8]
    return _sized(Mention(likely[0], None, place, False), likely, gib) if gib and place else None


def _family(gpu: Gpu) -> str:
    return gpu.name.partition("-")[0].upper()


def _sized(mention: Mention, cards: list[Gpu], gib: float) -> Mention:
    """A card reports up to a tenth less memory than it is sold with."""
    least = 0.9 * 1024 * gib
    gpu = min(cards, key=lambda each: (each.memory_mib < least, abs(each.memory_mib / 1024 - gib)))
    return mention._replace(gpu=gpu, gib=gib, is_size_known=gpu.memory_mib >= least)


def _mentions(passage: Passage, cards: list[Gpu], is_sure: bool) -> list[Mention]:
    families = {_family(gpu): gpu for gpu in cards}
    spellings = "|".join(re.escape(name).replace("RTX", "(?:RTX[ -]?)?") for name in families)
    text, found = passage.text[:_SEARCHED_CHARACTERS], []
    pattern = re.compile(rf"(?:(?<![\w./-])|(?<=\dx))({spellings})s?(?![\w.]\w| ?Ti)", re.IGNORECASE)
    for _, match in zip(range(50), pattern.finditer(text), strict=False):
        name = re.sub("[ -]", "", match[1]).upper()
        before, after = text[max(0, match.start() - 30) : match.start()], text[match.end() : match.end() + 30]
        count = _COUNT_BEFORE.search(before) or _COUNT_AFTER.match(after)
        if name.isdigit() and not (count or re.search(r"\b(?:an?|my|one|single) $", before)):
            continue
        if len(name) == 2 and match[1].islower() and not before.endswith(":"):
            continue  # `l4` is a variable's name, unless Slurm is asked for one.
        size = _SIZE_AFTER.match(after) or _SIZE_BEFORE.search(before)
        gpu, place = families.get(name) or families[f"RTX{name}"], passage.at_offset(match.start())
        found.append(Mention(gpu, count and int(count[1]), place, is_sure, size and float(size[1])))
    return found
