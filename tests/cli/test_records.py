"""`check` and `repair` on logs, curl commands, traces and transcripts."""

import base64
import json
import logging
import re
import shlex
import shutil
import subprocess
import sys

import anthropic
import pytest
from support import MODEL, assistant, make_client, result, text, use, user
from typer.testing import CliRunner

from toolbound.cli import app
from toolbound.history import repair
from toolbound.testing import FakeClaude

URL = "http://127.0.0.1:9/v1/messages"
KEY = "dummy0relay0key0123456789"
SHAPED_KEY = "sk-ant-" + "dummy" * 5
PROMPT = user('It\'s "订单 7" 🌿, for $5 & 10%! {a\\b}\n`Now`^')
GOOD = {"model": MODEL, "max_tokens": 9, "messages": [PROMPT]}
BAD = GOOD | {"messages": [PROMPT, assistant(use("t1", rush=True, note=None)), user("Well?")]}
BODY = json.dumps(BAD, ensure_ascii=False)
PRETTY = json.dumps(BAD, ensure_ascii=False, indent=2)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def toolbound(*args, input=None):
    return CliRunner().invoke(app, args, input=input, catch_exceptions=False)


def as_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def assert_reads(saved, request=BAD):
    for data in (saved, saved.replace("\n", "\r\n").encode("utf-16")):
        checked, repaired = toolbound("check", "-", input=data), toolbound("repair", "-", input=data)
        assert (checked.exit_code, repaired.exit_code) == (1, 0), checked.output
        assert "error[missing_result]" in checked.stdout
        assert json.loads(repaired.stdout) == repair(request).value
        assert KEY not in checked.output + repaired.output


# The SDK's debug log


@pytest.mark.slow
def test_the_log_that_the_environment_variable_turns_on_is_read(monkeypatch):
    program = (
        "import anthropic, json, sys\n"
        f"client = anthropic.Anthropic(base_url=sys.argv[1], api_key={KEY!r})\n"
        "for body in json.loads(sys.argv[2]): client.messages.create(**body)"
    )
    monkeypatch.setenv("ANTHROPIC_LOG", "debug")
    monkeypatch.setenv("PYTHONUTF8", "1")
    with FakeClaude("Yes.") as fake:
        command = [sys.executable, "-c", program, fake.url, json.dumps([GOOD, BAD])]
        assert_reads(subprocess.run(command, capture_output=True, encoding="utf-8").stderr)


LOG_LINES = {
    "plain": lambda message: message,
    "compose": lambda message: f"api-1  | 2026-01-05 10:00:00 DEBUG [anthropic] {message}",
    "coloured": lambda message: f"\x1b[34mDEBUG\x1b[0m \x1b[1m{message}\x1b[0m",
    "json": lambda message: json.dumps({"level": "debug", "message": message}),
}


@pytest.mark.parametrize("line", LOG_LINES.values(), ids=LOG_LINES)
@pytest.mark.parametrize("options", [{}, {"stream": True}, {"extra_body": {"service_tier": "auto"}}], ids=str)
def test_a_log_gives_the_request_that_was_sent(line, options, caplog):
    with FakeClaude() as fake, caplog.at_level(logging.DEBUG, "anthropic"), pytest.raises(anthropic.BadRequestError):
        make_client(fake.url, False).beta.messages.create(**BAD, **options, extra_headers={"X-Relay-Key": KEY})
    assert_reads("\n".join(map(line, caplog.messages)), dict(fake.requests[0]))


def logged(body, url="/v1/messages"):
    return f"DEBUG Request options: { {'method': 'post', 'url': url, 'json_data': body} }\n"


def test_the_last_request_with_an_error_is_taken_unless_another_is_asked_for():
    log = logged(BAD) + logged(BAD) + logged(BAD, "/v1/messages/count_tokens") + logged(GOOD)
    done = toolbound("check", "-", input=log)
    assert ("3 requests (with errors: 1, 2)" in done.stderr, "--> -:2, messages.1" in done.stdout) == (True, True)
    assert toolbound("check", "-", "--request", "3", input=log).stdout == "-: ok (request 3 of 3 in a debug log)\n"
    assert "there is no request 4" in toolbound("check", "-", "--request", "4", input=log).stderr


def test_a_request_that_is_cut_short_hides_no_other_and_does_not_pass():
    cut = logged(GOOD)[:-30] + "\n"
    assert_reads(logged(BAD) + cut)
    done = toolbound("check", "-", input=cut + logged(GOOD))
    assert (done.exit_code, "request 1 of 2 in a debug log, at line 1" in done.stderr) == (2, True)


# curl


def ansi_quoted(body):
    return "$'" + body.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("!", "\\u0021") + "'"


def escaped(body, marks):
    return re.sub(f"[{re.escape(marks)}]", r"\\\g<0>", body)


def for_cmd(word):
    """As a browser's "Copy as cURL (cmd)" writes it."""
    carets = re.sub(r"""[^a-zA-Z0-9\s_\-:=+~'/.,?;()*`]""", r"^\g<0>", escaped(word, '\\"'))
    return '^"' + re.sub(r"%(?=\w)", "%^", carets).replace("\n", "^\n\n") + '^"'


CURL = f"curl -s {URL} -H 'x-api-key: {KEY}' -H 'anthropic-version: 2023-06-01'"
QUOTED = shlex.quote(PRETTY)
FOR_ARGV = re.sub(r'(\\*)"', r'\1\1\\"', BODY)
BASH = {
    "single quotes": f"{CURL} \\\n  -d {QUOTED}",
    "double quotes": CURL + ' --data "' + escaped(BODY, '\\"$`') + '"',
    "browser": f"{CURL} \\\n  --data-raw {ansi_quoted(PRETTY)} \\\n  --compressed",
    "comment": f"{CURL} -H a:$(echo b) -d {QUOTED} # it's broken",
    "joined option": f"{CURL} -d{QUOTED} | cat",
    "heredoc": f"{CURL} -d @- <<'EOF'\n{PRETTY}\nEOF\n",
    "bare heredoc": f"{CURL} --data-binary @- << JSON | cat\n" + escaped(PRETTY, "\\$`") + "\nJSON\n",
    "substitution": f"{CURL} -d \"$(cat <<'EOF'\n{PRETTY}\nEOF\n)\"",
    "here-string": f"{CURL} -d @- <<< {QUOTED}",
    "echo": f"echo {QUOTED} | \\\n  {CURL} -d @-",
    "cat": f"cat <<'EOF' | {CURL} -d @-\n{PRETTY}\nEOF\n",
    "file": f"cat > body.json <<'EOF'\n{PRETTY}\nEOF\n{CURL} -d @body.json",
    "echoed file": f"echo {QUOTED} > body.json\n{CURL} -d @body.json",
    "script": f'#!/bin/bash\n# curl it, and don\'t wait\nBODY={QUOTED}\nreply=$({CURL} -d "${{BODY}}" )',
    "in a substitution": f"reply=$({CURL} -d {QUOTED})",
}
PASTED = {
    "prompt and reply": f'[root@web ~]# {CURL} \\\n> -d {QUOTED}\n{{"type": "error"}}',
    "markdown": f"It doesn't work:\n```bash\n$ {CURL} \\ \n  --json {QUOTED}\n```\n",
    "lost backslashes": f"{CURL}\n  -d {QUOTED}",
    "cmd": f'C:\\>curl {URL} ^\n  -H "x-api-key: {KEY}" ^\n  -d "{FOR_ARGV}"',
    "cmd, doubled quotes": f'curl {URL} -d "' + BODY.replace('"', '""').replace("`", "\\u0060") + '"',
    "browser for cmd": f"curl {for_cmd(URL)} ^\n  -H {for_cmd(f'x-api-key: {KEY}')} ^\n  --data-raw {for_cmd(PRETTY)}",
    "powershell": f"PS C:\\> curl.exe {URL} `\n  -d '" + BODY.replace("'", "''") + "'",
    "powershell 5": f"curl.exe {URL} `\n  -d '" + FOR_ARGV.replace("'", "''") + "'",
    "powershell, backticks": f'curl.exe {URL} -d "' + re.sub('[`"$]', r"`\g<0>", BODY) + '"',
    "powershell, here-string": f"$body = @' \n{PRETTY}\n'@\ncurl.exe {URL} -d $body",
}


@pytest.mark.parametrize("command", (BASH | PASTED).values(), ids=BASH | PASTED)
def test_a_curl_command_is_read(command, tmp_path):
    assert_reads(command)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not (shutil.which("bash") and shutil.which("curl")), reason="needs bash and curl")
@pytest.mark.parametrize("command", BASH.values(), ids=BASH)
def test_bash_and_curl_send_the_same(command):
    with FakeClaude() as fake:
        subprocess.run(["bash", "-c", command.replace(URL, f"{fake.url}/v1/messages")], capture_output=True)
    assert fake.requests == [BAD]


def test_nothing_in_a_file_is_run_or_opened(tmp_path):
    (tmp_path / "body.json").write_text(BODY, "utf-8")
    for saved in (
        f'touch made; {CURL} -H "a: `touch made`" -d "$(touch made)"',
        f"{CURL} -d @body.json",
        "Request options: {'url': '/v1/messages', 'json_data': {'messages': open('made', 'w')}}",
    ):
        assert toolbound("repair", "-", input=saved).exit_code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["body.json"]


# Traces


def har(*bodies, url=URL):
    headers = [{"name": "x-api-key", "value": KEY}]
    requests = [{"method": "OPTIONS", "url": url}]
    requests += [{"method": "POST", "url": url, "headers": headers, "postData": {"text": body}} for body in bodies]
    entries = [{"request": request, "response": {"content": {"text": json.dumps(GOOD)}}} for request in requests]
    return json.dumps({"log": {"version": "1.2", "entries": entries}}, indent=2)


def exchange(body):
    return {"request": {"method": "POST", "url": URL, "headers": {"x-api-key": KEY}, "body": body}, "response": GOOD}


TRACES = {
    "har": har(json.dumps(GOOD), BODY),
    "lines": as_lines(exchange(GOOD), exchange(BAD), exchange(GOOD)),
    "one exchange": json.dumps(exchange(BAD), indent=2),
    "array": json.dumps([exchange(BODY)]),
    "flat": as_lines({"type": "api_request", "id": 1, "path": "/v1/messages?beta=true", "requestBody": BODY}),
    "one level": as_lines({"url": URL, "headers": {"x-api-key": KEY}, "response": {}} | BAD),
    "bodies": as_lines(GOOD, BAD),
    "batch": json.dumps({"requests": [{"custom_id": "a", "params": BAD}]}),
    "http": f"POST /v1/messages HTTP/1.1\nx-api-key: {KEY}\n\n{PRETTY}\nHTTP/1.1 400 Bad Request\n\n{{}}",
}


@pytest.mark.parametrize("trace", TRACES.values(), ids=TRACES)
def test_a_trace_is_read(trace):
    assert_reads(trace)


# Claude Code


def event(uuid, parent, message, reply=None, **fields):
    message = message | ({"id": reply, "usage": {}} if reply else {})
    return {"parentUuid": parent, "uuid": uuid, "type": message["role"], "message": message} | fields


OPENING = [
    {"type": "summary", "summary": "Trees", "leafUuid": "z"},
    event("a", None, user("Count.")),
    event("b", "a", assistant(use("t1")), "m1"),
    event("c", "b", assistant(use("t2")), "m1"),
]
CALLS = [user("Count."), assistant(use("t1"), use("t2"))]
ANSWERED = [*CALLS, user(result("t1"), result("t2"))]
IN_TURN = [event("d", "c", user(result("t1"))), event("e", "d", user(result("t2")))]
NOTICE = {"type": "system", "uuid": "n", "content": "Conversation compacted"}
TRANSCRIPTS = {
    "one block to a line": ([*OPENING, *IN_TURN], ANSWERED),
    "results on forks": (
        [*OPENING, event("d", "b", user(result("t1"))), event("e", "c", user(result("t2")))],
        ANSWERED,
    ),
    "a subagent": ([*OPENING, *IN_TURN, event("s", None, user("Aside."), isSidechain=True)], ANSWERED),
    "an API error": ([*OPENING, *IN_TURN, event("f", "e", assistant("400"), isApiErrorMessage=True)], ANSWERED),
    "a notice between": (
        [*OPENING, *IN_TURN, NOTICE | {"parentUuid": "e"}, event("f", "n", assistant(text("Two.")), "m2")],
        [*ANSWERED, assistant(text("Two."))],
    ),
    "a rewind": ([*OPENING, event("d", "a", assistant("No."), "m2")], [user("Count."), assistant("No.")]),
    "compacted": ([*OPENING, NOTICE | {"parentUuid": None}, event("d", "n", user("Summary."))], [user("Summary.")]),
    "a cycle": (
        [event("a", "b", user("Hi.")), event("b", "a", assistant("Hello."))],
        [user("Hi."), assistant("Hello.")],
    ),
}


@pytest.mark.parametrize(("events", "messages"), TRANSCRIPTS.values(), ids=TRANSCRIPTS)
def test_a_transcript_gives_the_conversation_that_would_be_sent(events, messages):
    report = json.loads(toolbound("repair", "--json", "-", input=as_lines(*events)).stdout)
    assert (report["value"], report["changes"], report["remaining"]) == (messages, [], [])


def test_a_finding_in_a_transcript_has_the_line_of_its_message():
    done = toolbound("check", "-", input=as_lines(*OPENING, event("d", "c", user(result("t2")))))
    assert (done.exit_code, "--> -:3, messages.1.content.0" in done.stdout) == (1, True)


# All of them

RECORDS = [logged(BAD), BASH["heredoc"], TRACES["har"], TRACES["lines"], as_lines(*OPENING)]


@pytest.mark.parametrize("saved", RECORDS, ids=range(len(RECORDS)))
def test_a_record_is_never_replaced(saved, tmp_path):
    (tmp_path / "record").write_text(saved, "utf-8")
    for how in (["--in-place"], ["-o", "./record"]):
        with pytest.raises(Exception, match="for diagnosis only"):
            toolbound("repair", "record", *how)
    assert toolbound("repair", "record", "-o", "out").exit_code == 0
    assert toolbound("check", "out").exit_code == 0
    assert ((tmp_path / "record").read_text("utf-8"), len(list(tmp_path.iterdir()))) == (saved, 2)


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("command", ["check", "repair"])
@pytest.mark.parametrize("save", [lambda body: as_lines(exchange(body)), lambda body: har(json.dumps(body))])
def test_keys_inside_the_request_are_masked(save, command, flags):
    server = {"type": "url", "url": "http://127.0.0.1:9/mcp", "name": "s", "authorization_token": "hunter2"}
    messages = [user(f"KEY={KEY}"), assistant(use("t1", run=f"login {SHAPED_KEY} {KEY}")), user("Well?")]
    done = toolbound(command, "-", *flags, input=save(GOOD | {"messages": messages, "mcp_servers": [server]}))
    assert [key for key in (KEY, SHAPED_KEY, "hunter2") if key in done.output] == []
    assert (done.exit_code, "replaced by ***" in done.stderr) == (command == "check", True)


def test_what_only_resembles_a_key_is_kept():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": base64.b64encode(bytes(99)).decode()}
    thought["signature"] += "+AKIA" + "A" * 16
    messages = [user("api_key=YOUR_API_KEY_HERE"), assistant(thought, use("t1", password="p")), user(result("t1"))]
    request = GOOD | {"messages": messages}
    assert json.loads(toolbound("repair", "-", input=logged(request)).stdout) == request


def test_a_history_that_quotes_a_command_or_a_log_is_still_a_history():
    history = [user(f"{BASH['heredoc']}\n{logged(BAD)}")]
    assert toolbound("check", "-", input=json.dumps(history)).stdout == "-: ok (message array, JSON)\n"
    unescaped = f'[{{"role": "user", "content": "See:\n{logged(BAD)}"}}]'
    assert "broken JSON" in toolbound("check", "-", input=unescaped).stderr


@pytest.mark.parametrize(
    ("saved", "says"),
    [
        (f"{CURL} -d '{BODY}'", "an apostrophe in it is not escaped"),
        (f"{CURL} -d {QUOTED[:40]}", "cut short"),
        (f"{CURL} -d '{{\"messages\": [,]}}'", "at line 1, column 15 of the body"),
        (f'{CURL} -d "$BODY"', "in another file or a variable"),
        (f"{CURL} -d '{{“model”: 1}}'", "curly quotes"),
        (logged(GOOD).replace("'", "’"), "curly quotes"),
        (logged(GOOD).replace(" ", "\xa0"), "no-break spaces"),
        (f"{CURL} -d '[]'", "not one JSON object"),
        (har(BODY, url="http://127.0.0.1:9/v1/chat/completions"), "a HAR file with no body of a request"),
        (har(BODY[:50]), "cut short"),
        (f'INFO HTTP Request: POST {URL} "HTTP/1.1 400 Bad Request"', "ANTHROPIC_LOG=debug"),
        ("DEBUG Request options: {'method': 'post',\n 'url': '/v1/messages',", "wraps or shortens"),
        ("[log_55ed49] sending request {\n  body: { messages: [Array] }\n}", "TypeScript SDK"),
        (f"Invoke-WebRequest -Uri {URL}", "Copy it as cURL"),
        (as_lines(OPENING[0]), "transcript with no messages"),
        (json.dumps({"exchanges": [{"continues": 1, "request": {"messages": []}}]}), "only what each request adds"),
        (f"{{'request': Headers({{'x-api-key': '{KEY}'}})}}", "not plain data"),
    ],
    ids=lambda value: ascii(value[-25:]),
)
def test_a_record_without_a_whole_request_is_refused_with_the_cause(saved, says):
    done = toolbound("repair", "-", input=saved)
    assert (done.exit_code, done.stdout, KEY in done.stderr) == (2, "", False)
    assert says in done.stderr


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        ("x", " "),
        ("", "curl -d @body.json\n"),
        ("", "POST /v1/messages\n{\n"),
        ("", "Request options: {'json_data': {\n"),
        ('curl -d "{""', ' ""{""'),
        ("curl -d ", "$("),
    ],
)
@pytest.mark.one_in(3)
def test_a_long_file_of_loose_ends_is_refused(opening, repeated):
    """A reader that went back over the text at each of them would not finish."""
    done = toolbound("check", "-", input=opening + repeated * (600_000 // len(repeated)))
    assert (done.exit_code, len(done.stderr) < 1000) == (2, True)
