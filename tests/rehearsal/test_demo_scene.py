"""The demo ends with a rehearsal."""

from support import cli


def test_the_demo_rehearses_a_new_prompt_without_a_key(tmp_path):
    done = cli("demo", cwd=tmp_path)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])
    assert "3 cases: 2 same, 1 changed, 0 unsure" in done.stdout
    assert 'changed large-order\n  changes place_order {"quantity": 8} → {"quantity": 5}' in done.stdout
