"""`toolbound demo --serve`."""

import signal

import pytest
from demoing import demo
from serving import Api
from support import cli

from toolbound.testing import FakeClaude


@pytest.mark.slow
def test_it_has_runs_in_each_state_goes_on_with_them_and_leaves_nothing_behind(tmp_path):
    with FakeClaude() as other, demo(TMPDIR=str(tmp_path), ANTHROPIC_BASE_URL=other.url) as (process, link):
        api = Api(*link.split("/#token="))
        listed = api.get("/v1/runs?limit=200").json()["runs"]
        assert {run["reason"] or run["status"] for run in listed} >= {"answered", "waiting", "api_error", "cancelled"}
        assert [run["created"] for run in listed] == sorted((run["created"] for run in listed), reverse=True)
        days = api.get("/v1/stats").json()["rows"]
        assert len(days) >= 6 and all(float(day["cost"]) > 0 for day in days)
        oldest = api.get(f"/v1/runs/{listed[-1]['id']}/steps").json()["steps"]
        assert oldest[0]["at"][:10] in (days[0]["day"], days[1]["day"])

        open_runs = [run for run in listed if run["status"] == "waiting" or run["reason"] == "api_error"]
        (unknown,) = [api.get(f"/v1/runs/{run['id']}").json() for run in listed if run["unsettled"]]
        settlement = {"call_id": unknown["unsettled"][0]["id"], "happened": False}
        api.post(f"/v1/runs/{unknown['id']}/settlements", json=settlement).raise_for_status()
        reasons = {reason for run in open_runs for reason in go_on(api, run["id"])}
        assert reasons == {"approval_required", "earlier_unknown", "external", "api_error"}
        assert [api.rest(run["id"])["text"] for run in reversed(open_runs)] == [
            "The refund is made: RF-6789, 640.",
            "The refund is made: RF-9107, 85.",
            "退款已办理：RF-9133, 260。优惠券已发放：V-9133, 50。",
            "The warehouse says: Yes.",
            "物流状态：in transit。",
        ]
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, "")
    assert (other.requests, list(tmp_path.iterdir())) == ([], [])


def go_on(api, run_id):
    """Gives the run what it waits for, and yields the reason for each."""
    run = api.get(f"/v1/runs/{run_id}").json()
    if run["reason"]:
        api.post(f"/v1/runs/{run_id}/resume").raise_for_status()
        yield run["reason"]
    for call in run["pending"]:
        route, body = (
            ("results", {"result": "Yes."}) if call["reason"] == "external" else ("approvals", {"approve": True})
        )
        api.post(f"/v1/runs/{run_id}/{route}", json={"call_id": call["id"], **body}).raise_for_status()
        yield call["reason"]


@pytest.mark.parametrize("flags", [("--serve", "--live"), ("--port", "8000")])
def test_flags_that_do_not_go_together_are_refused(flags):
    done = cli("demo", *flags)
    assert (done.returncode, "--serve" in done.stderr) == (2, True)
