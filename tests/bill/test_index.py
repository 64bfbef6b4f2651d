import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolbound._tools.index import Index, kinds


def define(name, description="Does it.", **properties):
    return {"name": name, "description": description, "input_schema": {"type": "object", "properties": properties}}


TOOLS = [
    define("getOrder", "Looks one up."),
    define("get_order_order", "An order of orders: get order, get order."),
    define("list_cities"),
    define("checkHTTPStatus"),
    define("listSKUs"),
    define("save_address"),
    define("save_settings"),
    define("cancel", "Stops a shipment."),
    define("sync_repo", "Pulls from GitHub."),
    define("pay_back", "为指定订单办理退款"),
    define("log_out", "退出登录，不影响付款"),
    define("stock", "查询ERP库存"),
    define("bill", "請求書をダウンロードします"),
    define("ko", "주문을 취소합니다"),
    define("ru", "Возврат платежа"),
    define("fr", "Crée un dépôt"),
    define("book", trip={"type": "array", "items": {"properties": {"seatClass": {"enum": ["economy", 1, None]}}}}),
    define("send", how={"anyOf": [{"const": "pigeon"}, {"description": "The courier's number."}]}),
    {"name": "paint", "input_schema": {"$defs": {"Color": {"enum": ["magenta"]}}}},
    {"type": "web_search_20250305", "name": "web_search"},
    {"type": "mcp_toolset", "mcp_server_name": "crm"},
]
NAMES = {each["name"] for each in TOOLS if "name" in each}
INDEX = Index(TOOLS)


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("city", "list_cities"),
        ("http statuses", "checkHTTPStatus"),
        ("sku", "listSKUs"),
        ("addresses", "save_address"),
        ("setting", "save_settings"),
        ("cancelled", "cancel"),
        ("shipping", "cancel"),
        ("github", "sync_repo"),
        ("repository", "sync_repo"),
        ("退款", "pay_back"),
        ("我想把这个订单退款", "pay_back"),
        ("ＥＲＰ", "stock"),
        ("库", "stock"),
        ("ダウンロード", "bill"),
        ("주문 취소", "ko"),
        ("платежи", "ru"),
        ("depot", "fr"),
        ("seat_class", "book"),
        ("economy", "book"),
        ("pigeon", "send"),
        ("courier", "send"),
        ("magenta", "paint"),
        ("getOrder", "getOrder"),
        ("load `getOrder`, to get order after order", "getOrder"),
    ],
)
def test_the_right_tool_is_first(query, name):
    assert INDEX.search(query, NAMES)[0] == name


@pytest.mark.parametrize("query", ["", " ", "zebra", "天气", "the", "object", '" OR * NEAR(', "\ud83d\0", "z" * 99])
def test_no_match_finds_nothing(query):
    assert INDEX.search(query, NAMES) == []


@given(st.text())
def test_any_text_is_a_query_and_a_description(text):
    tools = [define("a", text), define("b", field={"description": text})]
    assert set(Index(tools).search(text, {"b"})) <= {"b"}
    assert Index(tools).search("a", {"a", "b"})[0] == "a"
    assert kinds(tools).isprintable()


def test_a_word_counts_most_in_a_name_and_least_in_a_parameter():
    tools = [
        define("job_blue", "Does work. Then rests.", rent={}),
        define("job_cyan", "Does work. Then rents.", week={}),
        define("job_gold", "Does rent. Then rests.", week={}),
        define("job_rent", "Does work. Then rests.", week={}),
    ]
    found = Index(tools).search("rent", {each["name"] for each in tools})
    assert found == ["job_rent", "job_gold", "job_cyan", "job_blue"]


def test_tools_that_are_left_out_take_no_place():
    index = Index([define(f"order_{n}") for n in range(20)])
    among = {f"order_{n}" for n in range(10, 20)}
    assert index.search("order_0", among) == [f"order_{n}" for n in range(10, 15)]
    assert len(index.search("order", among, most=7)) == 7


def test_a_long_list_of_values_does_not_hide_the_other_parameters():
    tools = [define("a", zone={"enum": [f"zone{n}" for n in range(10_000)]}, b={"description": "The courier."})]
    assert Index(tools).search("courier", {"a"}) == ["a"]


def test_no_tools():
    assert Index([]).search("order", NAMES) == []
    assert kinds([]) == ""


class Watched(list):
    """Definitions that count how often they are read, and hold up their first reader."""

    def __init__(self, tools):
        super().__init__(tools)
        self.reads, self.entered, self.go = 0, threading.Event(), threading.Event()

    def __iter__(self):
        self.reads += 1
        if self.reads == 1:
            self.entered.set()
            self.go.wait(30)
        return super().__iter__()


def test_it_is_built_once_at_the_first_search():
    tools = Watched(TOOLS)
    index = Index(tools)
    assert tools.reads == 0
    with ThreadPoolExecutor(8) as pool:
        searches = [pool.submit(index.search, "city", NAMES) for _ in range(8)]
        tools.entered.wait(30)
        tools.go.set()
    assert [each.result() for each in searches] == [["list_cities"]] * 8
    assert tools.reads == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork here.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_forked_while_it_is_being_built_can_search():
    tools = Watched(TOOLS)
    index = Index(tools)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(index.search, "city", NAMES)
        tools.entered.wait(30)
        if not (child := os.fork()):
            try:
                signal.alarm(30)
                os._exit(index.search("city", NAMES) != ["list_cities"])
            finally:
                os._exit(2)
        tools.go.set()
    assert os.waitpid(child, 0)[1] == 0


def test_kinds_are_the_words_of_names_with_the_commonest_first():
    tools = [define(name, name) for name in ("get_invoice", "getOrder", "list_orders", "create_order")]
    assert kinds(tools) == "order, invoice"


def test_kinds_show_the_language_of_descriptions():
    tools = [define("refund", "为指定订单办理退款。需要审批。"), define("get_stock", "查询库存")]
    assert kinds(tools) == "refund (为指定订单办理退款), stock (查询库存)"


def test_kinds_come_from_descriptions_when_names_say_nothing():
    tools = [define(f"api_{n}", ["Lists invoices.", "Books a flight.", "查询库存"][n % 3]) for n in range(30)]
    assert all(word in kinds(tools) for word in ("invoices", "flight", "查询库存"))


def test_kinds_of_a_large_catalogue_are_bounded_and_name_a_small_family():
    words = [f"{a}{b}{c}ak" for a in "bcdfg" for b in "aeiou" for c in "klmnprtvwz"]
    names = [f"shop_{word}_{verb}" for word in words[:230] for verb in words[230:239]]
    tools = [define(name, name) for name in [*names, "weather"]]
    text = kinds(tools)
    assert 1000 < len(text) <= 1500
    assert {"shop", "weather"} <= set(text.split(", "))
    assert kinds(tools[::-1]) == text
