"""A login that is a cookie. The headers are those that browsers send."""

import httpx2
import pytest
from callers import CALLERS
from serving import in_thread
from support import MODEL

from toolbound import AsyncAgent, DefinitionError
from toolbound.service import create_app
from toolbound.testing import FakeClaude

OURS, SIBLING, FRONT = "http://shop.example", "http://blog.shop.example", "https://app.shop.example"
SAME = {"Sec-Fetch-Site": "same-origin"}
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with FakeClaude(then="Fine.") as fake:
        agent = AsyncAgent(MODEL, client=fake.async_client(), journal=tmp_path_factory.mktemp("cookies") / "runs.db")
        app = create_app(agent, authenticate=CALLERS.get, cookie="session", origins=[FRONT])
        headers = {"Host": "shop.example", "Cookie": 'theme={"a": 1}; session=ann'}
        with in_thread(app) as url, httpx2.Client(base_url=url, headers=headers, trust_env=False) as client:
            yield client


@pytest.mark.parametrize(
    "headers",
    [
        SAME,
        SAME | {"Origin": "https://shop.example", "Host": "backend:8000", "Authorization": "Basic cHJveHk6cHc="},
        {"Sec-Fetch-Site": "same-site", "Origin": FRONT},
        {"Origin": OURS},
        {"Origin": FRONT, "Host": "backend:8000"},
        {"Referer": f"{OURS}/help?a=b"},
        {"Referer": f"{OURS}/", "X-Requested-With": "com.example.app"},
        {"X-Requested-With": "XMLHttpRequest"},
        JSON,
    ],
)
def test_the_applications_own_pages_can_read_and_change(browser, headers):
    me = browser.get("/v1/me", headers=headers)
    assert (me.json()["id"], me.headers["cache-control"]) == ("ann", "no-store")
    assert browser.post("/v1/runs", json={"prompt": "Go."}, headers=headers).status_code == 202


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": SIBLING} | JSON,
        {"Sec-Fetch-Site": "same-site", "Referer": f"{FRONT}/"},
        {"Sec-Fetch-Site": "cross-site", "Origin": OURS},
        {"Origin": SIBLING, "Content-Type": "application/x-www-form-urlencoded"},
        {"Origin": SIBLING, "X-Forwarded-Host": "blog.shop.example", "X-Requested-With": "x"} | JSON,
        {"Origin": "null", "Referer": f"{OURS}/"},
        {"Origin": f"{OURS}:8080"},
        {"Referer": f"{OURS}.other.example/"},
        {"Referer": f"{OURS}@other.example/"},
        {"Content-Type": "text/plain; application/json"},
        {"Referer": f"{SIBLING}/", "X-Requested-With": "com.example.app"},
        {},
    ],
)
def test_other_pages_can_neither_read_nor_change(browser, headers):
    for method, path in [
        ("GET", "runs"),
        ("GET", "chat/c/stream"),
        ("POST", "runs/x/cancel"),
        ("DELETE", "conversations/c"),
    ]:
        refusal = browser.request(method, f"/v1/{path}", headers=headers)
        assert (refusal.status_code, "`origins`" in refusal.text) == (403, True)
    assert browser.get("/v1/me", headers=headers | {"Authorization": "Bearer bob"}).json()["id"] == "bob"


def test_the_address_bar_can_only_read(browser):
    typed = {"Sec-Fetch-Site": "none"}
    run_id = browser.post("/v1/runs", json={"prompt": "Go."}, headers=SAME).json()["id"]
    page = browser.get(f"/v1/runs/{run_id}/timeline", headers=typed)
    assert (page.status_code, page.headers["cache-control"]) == (200, "no-store")
    assert browser.post(f"/v1/runs/{run_id}/cancel", headers=typed).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Cookie": "session=stale"},
        {"Cookie": "other=ann"},
        {"Cookie": "session=bob; session=ann"},
        {"Authorization": "Bearer x"},
    ],
)
def test_a_bad_or_planted_login_is_refused(browser, headers):
    assert browser.get("/v1/me", headers=SAME | headers).status_code == 401


def test_no_cookie_counts_unless_it_is_named(chats):
    assert chats.ann.get("/v1/me", headers=SAME | {"Authorization": "", "Cookie": "session=ann"}).status_code == 401


@pytest.mark.parametrize(
    "options",
    [
        {"cookie": True},
        {"origins": [OURS]},
        *({"cookie": "s", "origins": o} for o in (OURS, ["*"], ["null"], [f"{OURS}/"])),
    ],
)
def test_a_setting_that_cannot_work_is_refused(chats, options):
    with pytest.raises(DefinitionError, match=r"cookie|origins"):
        create_app(chats.agent, authenticate=CALLERS.get, **options)
