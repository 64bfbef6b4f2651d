"""A refusal costs little, however much is wrong with the body. Errors are counted, and nothing is timed."""

import pytest

MANY_FIELDS = {f"f{number}": 0 for number in range(5000)}
TEXT = {"type": "text", "text": "a"}


def chat(parts, role="user"):
    return {"id": "c", "messages": [{"id": "m", "role": role, "parts": parts}]}


def test_each_route_stops_at_the_first_of_many_errors(chats):
    run = chats.ask()
    bodies = [
        *(("/v1/chat", chat([part] * 900, role)) for part in ({}, 0) for role in ("user", "assistant")),
        ("/v1/chat", chat([TEXT]) | MANY_FIELDS),
        ("/v1/runs", {"prompt": [{}] * 900}),
        ("/v1/runs", {"prompt": [TEXT | MANY_FIELDS]}),
        *((f"/v1/runs/{run['id']}/{end}", MANY_FIELDS) for end in ("approvals", "results", "settlements")),
    ]
    for path, body in bodies:
        response = chats.ann.post(path, json=body)
        assert (response.status_code, len(response.json()["detail"].splitlines())) == (422, 1), response.text


@pytest.mark.parametrize(("role", "most"), [("user", 1000), ("assistant", 10_000)])
def test_a_message_with_too_many_parts_is_told_the_limit(chats, role, most):
    response = chats.ann.post("/v1/chat", json=chat([TEXT] * (most + 1), role))
    assert (response.status_code, f"at most {most} items" in response.text) == (422, True)


def test_a_message_with_the_most_parts_is_answered(chats):
    assert "Fine." in chats.ann.post("/v1/chat", json=chat([TEXT] * 1000)).text
