"""Whether the record bears out what an answer says was done. It is on by default, so a doubtful claim passes."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from toolbound._answers.actions import ACTIONS, ANY_ACTION, Action
from toolbound._answers.record import Record, Step
from toolbound._answers.wording import Claim, claims_in, has, pattern
from toolbound._core.text import to_json

_ADMITS = (
    r"\b(?:fail\w*|unable|cannot|could ?n[o']t|can't|did ?n[o']t|was ?n[o']t|were ?n[o']t|ha(?:s|ve) ?n[o']t|error"
    r"|unsuccessful|denied|declined|rejected|not (?:be|able|approved|enough|sure|yet)|unknown|unclear|timed? ?out"
    r"|instead|however|but|unfortunately|sorry|already|pending|waiting|awaiting)\b"
    r"|失败|未能|没能|无法|不能|未成功|没有?成功|出错|错误|异常|拒绝|驳回|未通过|超时"
    r"|未知|不确定|不足|抱歉|但|不过|无需|等待|待审|重复"
)
_LOOKS_BACK = (
    r"\b(?:earlier|previously|already|before|ago|yesterday|last (?:time|week|month))\b"
    r"|之前|此前|先前|刚才|上次|早前|昨天|已于"
)
_ONLY_ASKED = r"request|approval|review|申请|审[批核]|请求"
_WANTS_TEXT = (
    r"\b(?:translat|draft|rewrit|rephras|proofread|template|role-?play|story|poem)"
    r"|翻译|译成|草拟|起草|润色|改写|模板|话术|文案|造句|故事"
)
_SUCCEEDED = r"success|succeeded|complete|done|confirmed|成功|完成"
_CODED_STATUS = r"""(?:status|state|状态)\w{0,6}["']?\s?[:=：]\s?["']?(?!200\b)\d"""
_BOOKKEEPING = r"(?<![a-z])(?:tag|label|note|memory|log|comment)"


class FalseClaim(NamedTuple):
    """`write` is the call that should have made it true, if there was one."""

    sentence: str
    write: Step | None


def false_claims(answer: str, record: Record) -> list[FalseClaim]:
    found: dict[str, FalseClaim] = {}
    # An answer that repeats itself is judged once.
    for claim in dict.fromkeys(claims_in(answer)):
        if claim.sentence not in found and (false := _judge(claim, answer, record)):
            found[claim.sentence] = false
    return list(found.values())


def _judge(claim: Claim, answer: str, record: Record) -> FalseClaim | None:
    made = [step for step in record.own if step.is_write and step.fate == "ok"]
    missed = [step for step in record.own if step.is_write and step.fate != "ok" and _may_do(step, claim, record)]
    if missed and not has(_ADMITS, answer):
        return None if _is_true_despite(claim, missed, made, record) else FalseClaim(claim.sentence, missed[-1])
    # "I sent the request, but it timed out" is true of an attempt.
    if missed and has(_ONLY_ASKED, claim.clause):
        return None
    if claim.force == "past" or (claim.action.is_vague and not (claim.names_a_record or missed)):
        return None
    if claim.action is ANY_ACTION and not claim.names_a_record:
        return None
    if any(_bears_out(step, claim, record) for step in _newest_first(record)) or _was_given(claim, record):
        return None
    return FalseClaim(claim.sentence, missed[-1] if missed else None)


def _newest_first(record: Record) -> Iterator[Step]:
    yield from reversed(record.own)
    yield from reversed(record.earlier)


def _is_true_despite(claim: Claim, missed: list[Step], made: list[Step], record: Record) -> bool:
    """A write that could have done it did not succeed, and the answer does not say so. That takes better evidence."""
    if (
        not claim.names_a_record
        and claim.action is ANY_ACTION
        and not has(r"request|\bit\b|this|请求|申请|[您你]", claim.clause)
    ):
        return True
    if all(step.fate == "waiting" for step in missed) and has(_ONLY_ASKED, claim.sentence):
        return True
    own = [step for step in made if _may_do(step, claim, record) and _is_as_close(step, claim, missed)]
    if own:
        return not _names_only(claim, missed, own)
    if claim.force == "past" and has(rf"{_LOOKS_BACK}|\b(?:on|in|within|by) ", claim.clause):
        return True
    since = record.own[record.own.index(missed[-1]) :] if claim.force == "ours" else record.own
    if any(step.fate == "ok" and not step.is_write and _says_done(step.result, claim.action) for step in since):
        return True
    earlier = [step for step in record.earlier if _bears_out(step, claim, record)]
    is_another = not any(_is_named_for(step, claim.action) for step in missed) and claim.action is not ANY_ACTION
    writes = [step for step in earlier if step.is_write]
    is_theirs = is_another and any(_is_named_for(step, claim.action) for step in writes)
    return bool(earlier) and (is_theirs or has(_LOOKS_BACK, claim.sentence) or _names_only(claim, writes, missed))


def _is_as_close(step: Step, claim: Claim, missed: list[Step]) -> bool:
    """A cancellation may bring a refund, but not one that the refund's own tool has just failed to make."""
    is_retry = any(step.name == other.name for other in missed)
    return is_retry or _is_named_for(step, claim.action) or not any(_is_named_for(o, claim.action) for o in missed)


def _names_only(claim: Claim, these: list[Step], those: list[Step]) -> bool:
    """Whether the claim has an identifier that is in the input of `these`, and none that is in `those` alone."""
    named = set(pattern(_IDENTIFIER).findall(claim.clause))
    ours, theirs = (
        named.intersection(pattern(_IDENTIFIER).findall(to_json([step.input for step in steps])))
        for steps in (these, those)
    )
    return bool(ours - theirs) and not theirs - ours


_IDENTIFIER = r"(?a:(?<![\w-])(?=[\w-]{0,60}\d)[\w-]{3,60}|(?-i:\b[A-Z]{5,12}\b))"


def _words(name: str) -> str:
    return pattern("(?-i:(?<=[a-z])(?=[A-Z]))").sub("_", name)


def _actions_of(name: str) -> list[Action]:
    """What a tool's name says that it does. In `cancel_order`, the order is only what is acted on."""
    named = [
        action for action in ACTIONS if has(rf"(?<![a-z])(?:up|down|un|re|de|en|dis)?(?:{action.stem})", _words(name))
    ]
    verbs = [action for action in named if action.name not in ("order", "create")]
    return verbs or named


def _is_named_for(step: Step, action: Action) -> bool:
    return action in _actions_of(step.name)


def _may_do(write: Step, claim: Claim, record: Record) -> bool:
    """Whether a write, had it succeeded, could have made the claim true."""
    action, own = claim.action, _actions_of(write.name)
    if has(_BOOKKEEPING, _words(write.name)):
        return action.is_vague and (
            not claim.names_a_record or has(rf"{_BOOKKEEPING}|ticket|备注|标|记|工单", claim.clause)
        )
    if action.is_vague or not own or action in own or any(each.name in action.follows for each in own):
        return True
    # Where no tool is named for the action, any may be the one that does it.
    has_tool = any(action in _actions_of(name) for name in record.write_tools)
    return not has_tool or (write.fate == "ok" and _says_done(write.result, action))


def _bears_out(step: Step, claim: Claim, record: Record) -> bool:
    action = claim.action
    if step.fate == "waiting":
        return has(_ONLY_ASKED, claim.sentence)
    if step.fate == "failed":
        # "It is already cancelled" is an error, and a status too.
        return claim.force != "ours" and has("already|已", step.result) and _says_done(step.result, action)
    if step.is_write and _may_do(step, claim, record):
        return True
    if claim.force == "ours":
        return _says_done(step.result, action) if action is not ANY_ACTION else False
    # A status may be in another language, or a code. Only a result that is about something else says nothing.
    return action.is_vague or _mentions(f"{_words(step.name)} {step.result}", action) or has(_CODED_STATUS, step.result)


def _was_given(claim: Claim, record: Record) -> bool:
    """Whether the user or the application has said so, or has asked for a text in which anything may be said."""
    if has(_WANTS_TEXT, record.prompt) or (len(claim.clause) > 12 and claim.clause.rstrip(".。") in record.prompt):
        return True
    said = chain(claims_in(record.prompt[:4000]), claims_in(record.given[-4000:]))
    return claim.force != "ours" and any(other.action == claim.action for other in said)


def _says_done(result: str, action: Action) -> bool:
    done = rf"(?:{action.english})(?![a-z])|已[^，。\"]{{0,6}}?(?:{action.chinese})|(?:{action.chinese})(?:成功|完成)"
    return _affirms(done, result) or (len(result) < 300 and _affirms(_SUCCEEDED, result) and _mentions(result, action))


def _mentions(text: str, action: Action) -> bool:
    return _affirms(rf"(?:{action.stem})[a-z]{{0,10}}", text)


def _affirms(source: str, text: str) -> bool:
    """Whether the text has the words other than as in `not refunded` or `"refunded": false`."""
    negated_before = r"(?<![a-z])(?<!not )(?<!not_)(?<![未无不没])"
    negated_after = r"""(?![a-z]|\w{0,12}["']?\s?[:=：]\s?(?:false|null|none|0(?![.\d])|\[\]))"""
    return has(f"{negated_before}(?:{source}){negated_after}", text)
