"""The manual's code runs, its commands exist, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from itertools import takewhile

import pytest
import typer
from support import ROOT
from typer.testing import CliRunner

from toolbound.cli import app
from toolbound.testing import FakeClaude, call

READMES = [ROOT / "README.md", ROOT / "README.zh-CN.md"]
PAGES = [*READMES, *sorted((ROOT / "docs").rglob("*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]


def blocks_in(page, language):
    pattern = rf"^( *)```{language}\n(.*?)^\1```"
    return [textwrap.dedent(text) for _, text in re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)]


def code_in(page):
    """The tutorial's blocks are files, which test_tutorial.py runs. So are blocks with a title, in tests/hosts."""
    return "" if page.name == "tutorial.md" else "\n".join(blocks_in(page, "python"))


def shell_in(page):
    typed = re.findall(r"^\$ (.*)", "".join(blocks_in(page, "(?:console|text)")), re.MULTILINE)
    return "\n".join([*blocks_in(page, "sh"), *typed]).replace("\\\n", " ")


def model(request):
    answer = '{"sku": "DEMO-001", "left": 7}' if "output_config" in request else "7 are left."
    tools = [] if request.results else [tool["name"] for tool in request.get("tools", ())]
    if "get_weather" in tools:
        return call("get_weather", city="北京")
    if "place_order" in tools:
        return call("place_order", sku="DEMO-001", quantity=20)
    return call("lookup_stock", sku="DEMO-001") if "lookup_stock" in tools else answer


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.name)
def test_the_code_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with FakeClaude(then=model) as fake:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", fake.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-key")
        names = {"__name__": __name__}
        exec(compile(code_in(page), page.name, "exec"), names)
    assert fake.rejections == []
    assert "run" not in names or names["run"].status == "answered"
    if page in READMES:
        assert [each.outcome for each in names["run"].calls] == ["ok"]


@pytest.mark.parametrize("page", [page for page in PAGES if "def test_" in code_in(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_tests_in_a_page_pass(page, monkeypatch, tmp_path):
    (tmp_path / "test_page.py").write_text(code_in(page), "utf-8")
    with FakeClaude(then=model) as fake:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", fake.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-key")
        command = [sys.executable, "-m", "pytest", "-m", "not claude_recording"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout


def unknown_in(line):
    """The commands, flags, extras and scripts in a line of shell that toolbound does not have."""
    words = shlex.split(line, comments=True)
    yield from (word for word in words if word.startswith("scripts/") and not (ROOT / word).exists())
    for extras in re.findall(r'pip install "\.\[(.*?)\]', line):
        yield from set(extras.split(",")) - set(EXTRAS)
    if "toolbound" not in words or words[0] in ("cd", "pip"):
        return
    command = typer.main.get_command(app)
    for word in takewhile(lambda word: word not in ("|", "&&", "||", "--"), words[words.index("toolbound") + 1 :]):
        if word.startswith("--"):
            flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
            if word.partition("=")[0] not in ("--help", *flags):
                yield word
        elif parts := getattr(command, "commands", None):
            if word not in parts:
                yield word
                return
            command = parts[word]


@pytest.mark.parametrize("page", [page for page in PAGES if shell_in(page)], ids=lambda page: page.name)
def test_the_shell_commands_are_well_formed(page):
    assert subprocess.run(["bash", "-n"], input=shell_in(page).encode(), capture_output=True).stderr == b""
    lines = [line for line in shell_in(page).splitlines() if re.search("toolbound|scripts/|pip ", line)]
    assert [word for line in lines for word in unknown_in(line)] == []


@pytest.mark.parametrize(
    "line", ["toolbound runs lost", "toolbound run --lost", 'pip install ".[lost]"', "scripts/lost"]
)
def test_a_command_that_does_not_exist_is_noticed(line):
    assert [word.endswith("lost") for word in unknown_in(line)] == [True]


BY_NAME = re.compile(
    r"""\b(?:(?:pip3?|pipx|uv|uv tool|poetry|pdm) (?:install|add)|uvx)(?: +-\S+)* +['"]?toolbound\b(?! @)|toolbound\["""
)


def test_nothing_says_to_install_toolbound_by_name():
    """It is on no package index, so its name would fetch a stranger's package."""
    files = [path for folder in ("src", "docs", "examples") for path in (ROOT / folder).rglob("*")]
    texts = [
        path for path in files if path.suffix in (".py", ".md", ".js", ".html") and "node_modules" not in path.parts
    ]
    assert [path for path in [*READMES, ROOT / "CHANGELOG.md", *texts] if BY_NAME.search(path.read_text("utf-8"))] == []


@pytest.mark.parametrize("line", ["pip install -U toolbound", "uv add 'toolbound'", "It needs `toolbound[mcp]`."])
def test_an_install_by_name_is_noticed(line):
    assert BY_NAME.search(line)


def test_the_json_parses():
    assert [json.loads(block) for page in PAGES for block in blocks_in(page, "json")]


def test_the_readmes_have_the_same_commands_links_and_figures():
    def facts(page):
        text = page.read_text("utf-8")
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        links = [link for link in re.findall(r"\]\((.*?)\)", text) if not link.startswith("README")]
        return shlex.split(shell_in(page), comments=True), links, sorted(re.findall(r"\d+(?:\.\d+)?", prose))

    assert facts(READMES[0]) == facts(READMES[1])


def test_the_readmes_command_line_mends_a_history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    broken = json.loads((ROOT / "tests/broken_histories/missing-result-interrupted.json").read_bytes())
    (tmp_path / "chat.json").write_text(json.dumps(broken["request"]))
    check, repair = re.findall(r"^toolbound ([^#\n]*)", shell_in(READMES[0]), re.MULTILINE)
    assert [CliRunner().invoke(app, command).exit_code for command in (check, repair, check)] == [1, 0, 0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
        if not target.exists() or (
            anchor and anchor not in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        ):
            broken.append(link)
    assert broken == []


def test_the_files_that_contributors_are_sent_to_exist():
    named = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs/contributing.md").read_text("utf-8"))
    missing = {name for name in named if not ((ROOT / name).exists() or (ROOT / "src/toolbound" / name).exists())}
    assert named and missing <= {"shared/recordings", "build/site"}


def test_each_guarantee_names_a_test_that_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs" / "reference/guarantees.md").read_text("utf-8")))
    written = {
        name
        for path in (ROOT / "tests").rglob("test_*.py")
        for name in re.findall(r"def (test_\w+)", path.read_text("utf-8"))
    }
    assert (len(named) > 15, named - written) == (True, set())
