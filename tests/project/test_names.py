import re
from collections import Counter

from support import ROOT


def test_no_two_classes_share_a_name():
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    counts = Counter(re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert len(counts) > 100 and [name for name, count in counts.items() if count > 1] == []
