"""Which differences between two inputs are other values, and which are only other words."""

import uuid
from typing import Annotated

import pytest
from pydantic import Field

from toolbound import Tool, tool
from toolbound._runtime.rehearsal.matching import Gap, gap_between
from toolbound._runtime.rehearsal.turns import Recorded
from toolbound._tools.redaction import MASK
from toolbound._tools.tool import spec_of
from toolbound.mcp._tool import ServerSpec


def gap(old, new, spec=None):
    return gap_between(spec, Recorded("send", old, True), old, new)


def with_schema(**properties):
    schema = {"type": "object", "properties": properties}
    return spec_of(Tool.from_schema({"name": "send", "description": "Send.", "input_schema": schema}, lambda given: ""))


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        ("body", "We will refund $50 today.", "You will get $500 back."),
        ("body", "We will refund 50 euros.", "You get 60 euros back."),
        ("body", "Your order A-101 has been sent.", "We have sent order A-102."),
        ("body", "Booking ZFA04Y is cancelled.", "I cancelled ZFA04X for you."),
        ("body", "Please pay to 6222020200112233.", "The account is 6222020200112234."),
        ("body", "Write to ann@example.com.", "Please mail bob@example.com about it."),
        ("body", "Pay at https://a.example/pay.", "You can pay here: https://b.example/pay"),
        ("body", "We will send 2 kettles.", "We will send 20 kettles."),
        ("body", "已为您退款50元。", "500元已经退回，请查收。"),
        ("body", "好的，50元已退回。", "您好，500元会退给您。"),
        ("body", "We will refund 49.90.", "You get 94.90 back."),
        ("正文", "已为您退款五十元。", "五百元已经退回，请查收。"),
        ("备注", "订单A101已发货", "已寄出订单A102"),
        ("body", '{"to": "Ann Lee", "urgent": true}', '{"to": "Bob Ray", "urgent": true}'),
        ("to", "ann@mail.example.com, carl@mail.example.com", "bob@mail.example.com, carl@mail.example.com"),
        ("reply_to", "Ann Lee", "Bob Ray"),
        ("messageId", "消息甲乙丙丁", "消息甲乙丙戊"),
        ("context", "north shop", "south shop"),
        ("content_type", "text/html; charset=utf-8", "text/plain; charset=utf-8"),
        (
            "ship_to",
            "Long Lane, Little Town on the Hill, Kent, England",
            "Mill Lane, Little Town on the Hill, Kent, England",
        ),
        ("ship_to", "北京市朝阳区建国路八十八号现代城五号楼", "上海市浦东新区世纪大道一百号环球金融中心"),
        ("收件人", "张三丰、李四光、王五一、赵六合、钱七巧", "张三丰、李四光、王五一、赵六合、孙八方"),
        ("回复对象", "欧阳修文", "司马相如"),
    ],
)
def test_another_value_is_not_taken_for_other_words(field, old, new):
    assert gap({field: old}, {field: new}).values


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        ("description", "The kettle leaks.", "A leaking kettle."),
        ("transcript_summary", "She wants a refund.", "A refund is wanted."),
        ("messageBody", "We will refund $1,050.00.", "You will get 1050 dollars back."),
        ("body", "We will refund $50.", "Order A-101 is refunded, in 3 to 5 days."),
        ("body", "It takes 2 days, for order A-101.", "Order a-101 comes within 48 hours."),
        ("body", "See https://a.example/pay.", "It is at https://a.example/pay, as ever."),
        ("note_to_customer", "So sorry.", "We apologise."),
        ("notes", "已为您退款50元。", "¥50已经退回，请查收。"),
        ("退款原因", "水壶漏水了", "商品有质量问题"),
        (
            "say",
            "We are sorry that the kettle that you got leaks.",
            "It is a pity that your new kettle does not hold water.",
        ),
    ],
)
def test_other_words_are_not_taken_for_another_value(field, old, new):
    assert gap({field: old}, {field: new}) == Gap(prose=(field,))


def test_a_choice_is_a_value_wherever_the_schema_has_it():
    spec = with_schema(reasons={"type": "array", "items": {"enum": ["too late", "too dear"]}})
    assert gap({"reasons": ["too late"]}, {"reasons": ["too dear"]}, spec).values == ("reasons[0]",)


def test_an_argument_that_the_model_knows_by_another_name_is_compared():
    from mcp.types import Tool as Listed

    listed = Listed(name="pay", input_schema={"type": "object", "properties": {"金额": {"type": "number"}}})
    spec = ServerSpec(listed, "pay", None, {})
    (shown,) = spec.held_to.schema["properties"]
    assert (shown != "金额", gap({shown: 5}, {shown: 500}, spec).values) == (True, (shown,))


def test_a_default_that_is_made_anew_is_no_difference():
    @tool
    def pay(amount: int, key: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)]) -> None:
        """Pay."""

    assert gap({"amount": 1}, {"amount": 2}, spec_of(pay)).values == ("amount",)
    assert gap({"amount": 1}, {"amount": "1"}, spec_of(pay)) == Gap()


def test_a_null_that_clears_a_field_is_a_value_and_one_that_is_its_default_is_not():
    @tool
    def assign(owner: str | None = None) -> None:
        """Assign."""

    assert gap({}, {"owner": None}, with_schema(owner={"type": ["string", "null"]})).values == ("owner",)
    assert gap({}, {"owner": None}, spec_of(assign)) == Gap()


def test_a_mask_stands_for_any_value_however_many_there_are():
    old = {"cards": " or ".join([MASK] * 5)}
    assert (gap(old, {"cards": "1 or 2 or 3 or 4 or 5"}), gap(old, {"cards": "1 or 2"}).values) == (Gap(), ("cards",))
