"""The manual's FastAPI app, served by uvicorn."""

import pytest

pytestmark = pytest.mark.slow


def test_a_retried_request_gets_the_same_run(project):
    with project.serve("uvicorn", "api:app", "--fd", "{fd}") as http:

        def ask(prompt, customer="ann", key="k-1"):
            return http.post("/ask", json={"prompt": prompt}, headers={"customer": customer, "idempotency-key": key})

        first = ask("stock").json()
        assert first == {"id": "ann_k-1", "status": "answered", "text": "7"}
        assert (ask("stock").json(), len(project.fake.requests)) == (first, 2)
        assert ask("something else").status_code == 409
        assert ask("stock", customer="bob").json()["id"] == "bob_k-1"
        assert [ask(" ").status_code, ask("stock", key="a/b").status_code] == [422, 422]
