"""Tells free text, which differs every time, from a value that happens to be made of words.

In doubt it is a value: a false `changed` is looked at, and a false `same` is deployed.
"""

import re
import unicodedata
from decimal import Decimal

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\W\d_]{2,}")
_PART_OF_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[\u3400-\u9fff]+")
# These two are searched for in a field's name, as lower-case words with spaces between.
_FOR_PROSE = re.compile(
    r"\b(body|text|message|msg|reply|answer|note|remark|memo|reason|summary|comment|description|content|subject|title|"
    r"thought|explanation)s?\b|(内容|正文|备注|原因|理由|回复|标题|说明|描述|摘要|留言|消息)$"
)
_EXACT = re.compile(
    r"\b(addr|address|street|destination|location|name|recipient|payee|sql|query|command|code|script|path|url)(e?s)?\b|"
    r"\b(to|from|cc|bcc|by|id|key|ref|type|status|author|owner)s?$|地址|姓名|名称"
)
_ENDS_A_SENTENCE = re.compile(r"[^\W\d]{2}[.!?](\s|$)|。")
_WORDS_OF_ANY_PROSE = 8

_NUMBER = r"(?<!\d)(?<!\d[,.])\d[\d,]*(?:\.\d+)?"
_CURRENCY = "[$€£¥]|usd|eur|gbp|cny|rmb"
# Two decimals make a number an amount too.
_AFTER_AMOUNT = rf" ?(?:{_CURRENCY}|dollar|pound|yuan|美?元|块)|(?<=\.\d\d)(?!\.?\d)"
# What a reader would act on. Each is cut out of the text before the next is looked for.
_FACTS = {
    "link": re.compile(r"https?://[!-~]*[\w/]", re.ASCII),
    "mailbox": re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+", re.ASCII),
    "amount": re.compile(rf"(?:{_CURRENCY}) ?({_NUMBER})|({_NUMBER})(?:{_AFTER_AMOUNT})"),
    "amount in words": re.compile(r"[零一二两三四五六七八九十百千万]{1,20}元"),
    # Not "2nd", "10am" or "3-day".
    "id": re.compile(r"(?<![\w-])(?!\d{1,4}-?[a-z]+\b)(?=[\w-]*[a-z]|\d{5})(?=[\w-]*\d)\w[\w-]*", re.ASCII),
}


def is_reworded(name: str, old: str, new: str) -> bool:
    """Whether the field `name` holds free text both times, which says nothing else. One that was left out is ""."""
    name = " ".join(_PART_OF_NAME.findall(name)).lower()
    old, new = (unicodedata.normalize("NFKC", text).lower() for text in (old, new))
    (old_facts, old_rest), (new_facts, new_rest) = _facts_in(old), _facts_in(new)
    words = [len(_WORD.findall(text)) * (" " in text.strip() or not text.isascii()) for text in (old_rest, new_rest)]
    are_sentences = min(words) >= _WORDS_OF_ANY_PROSE and any(map(_ENDS_A_SENTENCE.search, (old, new)))
    if _EXACT.search(name) or not (are_sentences or (_FOR_PROSE.search(name) and max(words) >= 2)):
        return False
    # One wording may mention what another leaves out. But a fact in the place of another is no matter of wording.
    is_replaced = any(old_facts[kind] - new_facts[kind] and new_facts[kind] - old_facts[kind] for kind in _FACTS)
    has_other_figures = old_rest != new_rest and re.split(r"\d+", old_rest) == re.split(r"\d+", new_rest)
    return not (is_replaced or has_other_figures)


def _facts_in(text: str) -> tuple[dict[str, set[object]], str]:
    """The facts of each kind, and the text without them."""
    found: dict[str, set[object]] = {}
    for kind, pattern in _FACTS.items():
        matches = pattern.finditer(text)
        found[kind] = {Decimal((m[1] or m[2]).replace(",", "")) if kind == "amount" else m[0] for m in matches}
        text = pattern.sub(" ", text)
    return found, text
