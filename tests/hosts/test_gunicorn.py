"""The manual's Django view, served by the manual's gunicorn command. ATOMIC_REQUESTS is on."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from serving import until
from shop_project import FILES

from toolbound import Agent, RunConflict

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ask(project):
    with project.serve(*FILES["serve.sh"].split(), "--bind", "fd://{fd}") as http:
        yield lambda prompt, customer: http.post(
            "/ask", data={"prompt": prompt}, headers={"customer": customer, "connection": "close"}
        ).json()


def test_forked_workers_share_an_agent_that_has_run_in_the_master(project, ask):
    assert ask("stock", "1")["text"] == '[{"sku":"DESK","stock":7}]'
    assert ask(" ", "1") == {"error": "The prompt is empty."}
    assert project.journal.get("before-the-fork").status == "answered"
    customers = [str(number) for number in range(10, 22)]
    with ThreadPoolExecutor(len(customers)) as pool:
        answers = list(pool.map(lambda customer: ask("order", customer), customers))
    runs = [project.journal.get(answer["id"]) for answer in answers]
    assert [(run.caller.id, run.calls[0].outcome) for run in runs] == [(customer, "ok") for customer in customers]
    assert [answer["text"] for answer in answers] == [run.calls[0].result for run in runs]
    assert [len(project.orders(customer)) for customer in customers] == [1] * len(customers)


def test_the_run_of_a_killed_worker_is_free_while_the_master_lives(project, ask):
    project.hold("2")
    with (
        ThreadPoolExecutor() as pool,
        Agent("m", client=project.fake.client(), journal=project.folder / "runs.db") as me,
    ):
        asking = pool.submit(ask, "order", "2")
        [pid] = until(lambda: project.orders("2"))
        [run] = me.runs(caller="2")
        with pytest.raises(RunConflict):
            me.resume(run.id)
        os.kill(pid, signal.SIGKILL)
        assert isinstance(asking.exception(), httpx2.TransportError)
        assert (ask("stock", "3")["status"], me.get(run.id).status) == ("answered", "running")
        run = me.resume(run.id)
    assert (run.status, run.calls[0].outcome, project.orders("2")) == ("answered", "unknown", [pid])
