"""Reads a lang_id, and knows the scripts that are written without spaces between words."""

import functools
from typing import Any

import regex

# Class SA is Thai, Lao, Khmer, Burmese and their kin. Japanese's mark for a long vowel belongs to no script.
UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Line_Break=SA}\u30fc]"
CHINESE = ("zh", "yue", "wuu", "nan", "hak")
UNSPACED_LANGUAGES = (*CHINESE, "ja", "th", "lo", "my", "km")

# ISO 639-2 and 639-3 for the languages that Whisper knows, after the code that it knows them by.
_LONG_CODES = """
af:afr am:amh ar:ara:arb as:asm az:aze:azj ba:bak be:bel bg:bul bn:ben bo:bod:tib br:bre bs:bos ca:cat cs:ces:cze
cy:cym:wel da:dan de:deu:ger el:ell:gre en:eng es:spa et:est:ekk eu:eus:baq fa:fas:per:pes fi:fin fo:fao fr:fra:fre
gl:glg gu:guj ha:hau he:heb hi:hin hr:hrv ht:hat hu:hun hy:hye:arm id:ind is:isl:ice it:ita ja:jpn jw:jav:jv
ka:kat:geo kk:kaz km:khm kn:kan ko:kor la:lat lb:ltz ln:lin lo:lao lt:lit lv:lav:lvs mg:mlg mi:mri:mao mk:mkd:mac
ml:mal mn:mon:khk mr:mar ms:msa:may:zsm mt:mlt my:mya:bur ne:nep:npi nl:nld:dut nn:nno no:nor:nob:nb oc:oci pa:pan
pl:pol ps:pus pt:por ro:ron:rum ru:rus sa:san sd:snd si:sin sk:slk:slo sl:slv sn:sna so:som sq:sqi:alb sr:srp su:sun
sv:swe sw:swa:swh ta:tam te:tel tg:tgk th:tha tk:tuk tl:tgl:fil tr:tur tt:tat uk:ukr ur:urd uz:uzb:uzn vi:vie yi:yid
yo:yor zh:zho:chi:cmn
"""


@functools.cache
def _codes() -> dict[str, str]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    spellings = (entry.split(":") for entry in _LONG_CODES.split())
    return TO_LANGUAGE_CODE | {other: code for code, *others in spellings for other in others}


def language_of(args: dict[str, Any]) -> str | None:
    """One code for each language, whether lang_id is zh-CN, zho, cmn_Hans or Chinese."""
    given = args.get("lang_id", "").strip().lower().replace("_", "-").split("-")[0]
    return _codes().get(given, given) or None


def letters_apart(text: str) -> str:
    """Makes each character of an unspaced script a word, and leaves the words of other scripts whole."""
    return " ".join(regex.sub(UNSPACED_LETTER, r" \g<0> ", text).split())


def scripts_apart(text: str) -> str:
    """Puts spaces around each stretch of an unspaced script."""
    return regex.sub(f"{UNSPACED_LETTER}+", r" \g<0> ", text)


def letters_together(text: str) -> str:
    """Drops the spaces beside an unspaced script, which only stand for punctuation."""
    return regex.sub(f"(?<={UNSPACED_LETTER}) | (?={UNSPACED_LETTER})", "", " ".join(text.split()))
