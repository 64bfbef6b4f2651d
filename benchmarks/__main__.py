import importlib
import os
import platform
import sys
import time
from importlib.metadata import version

NAMES = [
    "rounds",
    "parts",
    "stream",
    "parallel",
    "concurrent",
    "startup",
    "served",
    "growth",
    "leaks",
    "faults",
    "history",
    "journal",
    "stats",
    "conversation",
    "conversations",
    "rehearsal",
    "bill",
    "routes",
    "chat",
]
PACKAGES = ["toolbound", "anthropic", "pydantic-ai-slim", "langchain", "langchain-anthropic", "aiohttp"]

# No key is used, and nothing is traced or leaves loopback. Child processes inherit this.
for name in list(os.environ):
    if name.startswith(("ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_")):
        del os.environ[name]
os.environ.update(LANGSMITH_TRACING="false", PYDANTIC_AI_NO_BANNER="1", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {min(unknown)}. Choose from: {', '.join(NAMES)}.")
print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
print(", ".join(f"{package} {version(package)}" for package in PACKAGES))
for name in sys.argv[1:] or NAMES:
    print(f"\n# {name}\n", flush=True)
    began = time.monotonic()
    importlib.import_module(f"benchmarks.{name}").main()
    print(f"That took {time.monotonic() - began:.0f} s.")
