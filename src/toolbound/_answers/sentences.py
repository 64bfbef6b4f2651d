"""Finds the sentences in which an answer says that something was done. When in doubt, it finds nothing."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

from toolbound._answers.actions import ACTIONS, ANY_ACTION, NOUNS, RECORDS, Action

# "ours" says that we did it. "done" says that it has been done. "past" is a plain past or a state, which is a claim
# only if a write has just failed to bring it about.
Force = Literal["ours", "done", "past"]


class Claim(NamedTuple):
    """One thing that an answer says was done.

    Attributes:
        names_a_record: It is about something that a backend keeps, and not about the answer's own text.
        is_the_users: It is about what we did, or about something of the user's, and not about the world at large.
    """

    action: Action
    force: Force
    clause: str
    sentence: str
    names_a_record: bool
    is_the_users: bool


@cache
def pattern(source: str) -> re.Pattern[str]:
    """Patterns are compiled when first needed, since most answers need few of them."""
    return re.compile(source, re.IGNORECASE)


def has(source: str, text: str) -> bool:
    return pattern(source).search(text) is not None


_QUOTED = r'```(?s:.{0,20000}?)```|"[^"\n]{8,500}"|“[^”\n]{0,500}”|「[^」\n]{0,500}」|(?m:^[ \t]{0,8}>.*)'
_SENTENCE = r"(?:[^.!?。！？\n]|\.(?=\w)){1,1000}[.!?。！？:：]?"
_CLAUSE = r"(?:[^,;，；：—]|,(?=\d))+"


def sentences(answer: str) -> list[str]:
    """The answer's own sentences, without what it quotes and without emphasis."""
    own = pattern(_QUOTED).sub(" ", answer).replace("’", "'")
    return pattern(_SENTENCE).findall(pattern(r"[*`]+").sub("", own))


_ALL = (*ACTIONS, ANY_ACTION)
_PARTICIPLE = "|".join(action.english for action in _ALL)
_ADVERBS = r"(?:(?:\w{3,12}ly|now|just|already|also|all|both|gone ahead and|went ahead and) ){0,3}"
_ENGLISH = (
    rf"\b(?:(?P<ours>(?:I|we)(?:'ve| have)?)|(?P<done>(?:has|have|'s|'ve) {_ADVERBS}been)|(?P<past>is|are|was|were)"
    rf"|(?P<bare>successfully)) (?P<adverbs>{_ADVERBS})(?P<verb>{_PARTICIPLE})\b(?P<well> successfully)?"
    rf"(?:(?=[^.]{{0,60}}? and (?P<also>{_PARTICIPLE})\b))?"
    rf"|^\W{{0,8}}(?:\w+ ){{1,3}}?(?P<headline>{_PARTICIPLE})(?P<also_well> successfully)?\W{{0,8}}$"
    r"|\b(?:went|gone) through\b(?! (?:the|your|all|each|our))|\bis (?:on its way|back on)\b"
)
_UNSURE_BEFORE = (
    r"\b(?:if|once|after|when(?:ever)?|until|unless|whether|before|as soon as|in case|ensure|make sure|verify|check"
    r"|hope|assum\w+|provided|suppose|will|would|should|may|might|must|could|can|cannot|not|never|no|none|nothing"
    r"|neither|unable|said|mentioned|say|says"
    r"|since|because|means|believe|think|wish|to confirm|please confirm)\b|n't|'ll"
    r"|\b(?:orders|items|those|any\w*|ones|\w+s) (?:that|which) $"
)
_UNSURE_AFTER = r"^ ?(?:no|nothing|none|sure|a note|a mistake|an error|an? (?:attempt|assumption|typo))\b"

_VERB = "|".join(action.chinese for action in _ALL)
_FOR_YOU = r"[为帮给替向](?:您|你|客户|用户|顾客)"
_CHINESE_ADVERBS = r"(?:经|被|成功|顺利|正式|全部|全额|原路|自动|重新|立即|加急|同步|按.{0,6}?要求){0,4}"
# What lies between "已为您" and the verb. With a verb of reading in it, the rest is only what was read.
_GAP = (
    r"(?:(?![查找核看算列搜筛未没不无]|整理|检索|获取|了解|准备|推荐|分析|确认|说明|介绍|解释|收到|尝试|记录|提供|对比"
    r"|总结|统计|汇总).){0,30}?"
)
_CHINESE = (
    rf"(?P<ours>(?:已|刚刚?){_CHINESE_ADVERBS}(?:{_FOR_YOU}|[将把]){_GAP}|我(?:们|这边)?已{_CHINESE_ADVERBS})(?P<verb>{_VERB})"
    rf"|(?P<served>{_FOR_YOU}){_GAP}(?P<served_verb>{_VERB})(?:好?了|好啦|成功|完成|完毕)"
    rf"|已(?P<adverbs>{_CHINESE_ADVERBS})(?P<done>{_VERB})"
    rf"|成功(?:{_FOR_YOU})?(?P<well>{_VERB})"
    rf"|(?P<ended>{_VERB})(?:已经?)?(?:成功|完成|完毕|好了)"
)
_CHINESE_UNSURE_BEFORE = (
    r"如果|如若|若|假如|假设|一旦|是否|能否|有没有|等(?!级)|待|只要|只有|除非|确保|请确认|对于|凡|未|没|不|无法|并非"
    r"|应该|也许|可以|(?<![功性智])能|会(?![员议])|即将|将$|(?<![重主摘])要(?!求)|正在|准备|马上|稍后|需(?!求)"
    r"|说|提到|表示|代表|意味|显示|提示|由于|因为|既然|以为|^\W*如"
)
# A condition, a question, a failure, or a noun that the verb only qualifies.
_CHINESE_UNSURE_AFTER = (
    r"^(?:的|率|过的|失败|未|不|与否|[前时]|期限?|状态|进度|政策|规则|记录|流程|条件|方式|说明"
    r"|订单[数列有]|商品|金额|人数|数量|[：:]? ?\d+ ?[笔单个]$)"
    r"|^(?:订单|用户|同学|客户|会员|人员)[\u4e00-\u9fff]{3}"
    r"|(?<![稍售最然随])后\W*$|^[^，]{0,6}(?<![稍售最然随])后|的话|[吗么呢]\W*$|即可|才|就[会能可]|时\W*$"
)


_OWN_TEXT = (
    r"\b(?:below|above|draft|summary|list|table|example|results|by (?:date|name|price)|alphabetically)\b"
    r"|如下|以下|草稿|清单|列表|表格|示例"
)


_INTRODUCES = r"template|example|sample|draft|possib|reasons|causes|模板|示例|例如|草稿|可能|原因"


def claims_in(answer: str) -> Iterator[Claim]:
    for sentence in sentences(answer):
        # What follows such a heading is a sample, or a list of what may be the case.
        if sentence.rstrip().endswith((":", "：")) and has(_INTRODUCES, sentence):
            return
        clauses = pattern(_CLAUSE).findall(sentence)
        # A Chinese sentence may state one thing and ask another. An English question usually asks from its start.
        if sentence.endswith(("?", "？")):
            clauses = clauses[:-1]
        for clause in map(str.strip, clauses):
            for verb, force in (*_english(clause), *(() if clause.isascii() else _chinese(clause))):
                yield _claim(verb, force, clause, sentence.strip())


def _english(clause: str) -> Iterator[tuple[str, Force]]:
    for found in pattern(_ENGLISH).finditer(clause):
        verb = found["verb"] or found["headline"] or "done"
        before = clause[: found.start("headline") if found["headline"] else found.start()]
        if has(_UNSURE_BEFORE, before) or has(_UNSURE_AFTER, clause[found.end() :]):
            continue
        is_stressed = (
            found["well"] or found["also_well"] or found["bare"] or has("success|now|just", found["adverbs"] or "")
        )
        if found["ours"]:
            yield from ((each, "ours") for each in (verb, found["also"]) if each)
        elif verb.lower() == "confirmed" and has(
            "^\\W*(?:your )?(?:order|booking|reservation) (?:is )?confirmed", clause
        ):
            yield verb, "done"
        else:
            yield verb, "done" if found["done"] or is_stressed or (found["headline"] and "!" in clause) else "past"


def _chinese(clause: str) -> Iterator[tuple[str, Force]]:
    for found in pattern(_CHINESE).finditer(clause):
        before = clause[: found.start()]
        if has(_CHINESE_UNSURE_BEFORE, before) or has(_CHINESE_UNSURE_AFTER, clause[found.end() :]):
            continue
        verb = found["verb"] or found["served_verb"] or found["done"] or found["well"] or found["ended"]
        # "您已下单" says what the user has done.
        is_theirs = found["done"] and has("[您你](?:之前|此前|确实)?$", before) and "成功" not in found["adverbs"]
        yield verb, "ours" if found["ours"] or found["served"] else "past" if is_theirs else "done"


def _claim(verb: str, force: Force, clause: str, sentence: str) -> Claim:
    action = next(action for action in _ALL if pattern(f"{action.english}|{action.chinese}").fullmatch(verb))
    before, _, after = clause.partition(verb)
    named = _first_noun(f"{before} {after}")
    # "The refund has been issued" and "退款已提交" are about a refund.
    if action is ANY_ACTION or has("issued|created|创建|发放", verb):
        subject = _first_noun(f"{before[:40]} {after[:20]}")
        action = next((each for each in ACTIONS if each.name == subject), action)
    is_text = has(_OWN_TEXT, clause)
    if is_text and has("^(?:sent|ordered|发送)$", verb):
        force = "past"
    is_the_users = force == "ours" or has(r"\byour?\b|[您你]", clause) or has(r"\bit\b|^\W*(?:已经?|成功)?$", before)
    # A count, as in "120 orders have been paid", is a report.
    is_report = has(r"(?<![\w-])\d+ ?(?:[笔个单张]|(?:\w+s )?have)", before)
    names_a_record = bool(named or has(RECORDS, clause)) and not (is_text or is_report)
    return Claim(action, force, clause, sentence, names_a_record, is_the_users)


def _first_noun(text: str) -> str | None:
    """The action that the text's first noun names. An order is also what other actions act on, so it comes last."""
    nouns = "|".join(f"(?P<{name}>{nouns})" for name, nouns in NOUNS.items())
    found = [each.lastgroup for each in pattern(f"(?<![a-z])(?:{nouns})").finditer(text)]
    return next((name for name in found if name != "order"), found[0] if found else None)
