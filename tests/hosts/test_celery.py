"""The manual's task, in Celery's prefork worker. The broker is a folder."""

import os
import signal
import subprocess

import pytest
from serving import until

pytestmark = pytest.mark.slow

SENDER = """
import sys, django
django.setup()
import shop.worker
from django.db import transaction
from shop.tasks import answer, answer_after_commit
for line in sys.stdin:
    exec(line)
"""


@pytest.fixture(scope="module")
def send(project):
    """Runs a line in a process that can send tasks."""
    flags = "--pool prefork --concurrency 2 --loglevel INFO --without-mingle --without-gossip --without-heartbeat"
    project.launch("-m", "celery", "--app", "shop.worker", "worker", *flags.split())
    sender = project.launch("-c", SENDER, stdin=subprocess.PIPE, text=True)
    return lambda line: print(line, file=sender.stdin, flush=True)


def order(name):
    return f"answer.apply_async(('order', '{name}'), task_id='{name}')"


def finished(project, name, times=1):
    until(lambda: project.log.count(f"[{name}] succeeded") == times)
    run = project.journal.get(name)
    return run.status, [call.outcome for call in run.calls], len(project.orders(name))


def test_a_task_that_is_delivered_again_does_no_new_work(project, send):
    before = len(project.fake.requests)
    for times in (1, 2):
        send(order("twice"))
        assert finished(project, "twice", times) == ("answered", ["ok"], 1)
    assert len(project.fake.requests) - before == 2


def test_a_delivery_that_meets_the_running_task_is_retried(project, send):
    release = project.hold("overlap")
    send(order("overlap"))
    until(lambda: project.orders("overlap"))
    send(order("overlap"))
    until(lambda: "Run overlap is held" in project.log)
    release()
    assert finished(project, "overlap", 2) == ("answered", ["ok"], 1)


def test_the_soft_time_limit_waits_for_the_write_and_the_retry_resumes(project, send):
    release = project.hold("slow")
    send(order("slow"))
    [pid] = until(lambda: project.orders("slow"))
    os.kill(pid, signal.SIGUSR1)  # This is how Celery tells a process that its time is up.
    release()
    assert finished(project, "slow") == ("answered", ["ok"], 1)
    assert "SoftTimeLimitExceeded" in project.log


def test_a_task_whose_process_is_killed_in_a_write_does_not_repeat_it(project, send):
    project.hold("killed")
    send(order("killed"))
    [pid] = until(lambda: project.orders("killed"))
    os.kill(pid, signal.SIGKILL)
    assert finished(project, "killed") == ("answered", ["unknown"], 1)


def test_a_task_is_sent_only_if_the_transaction_commits(project, send):
    send("with transaction.atomic(): answer_after_commit('order', 'undone'); transaction.set_rollback(True)")
    send("with transaction.atomic(): answer_after_commit('order', 'committed')")
    until(lambda: list(project.journal.runs(caller="committed", status="answered")))
    assert (len(project.orders("committed")), list(project.journal.runs(caller="undone"))) == (1, [])
