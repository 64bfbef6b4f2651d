import importlib
import os
import platform
import sys

NAMES = ["history", "journal"]

for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
    del os.environ[name]
if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {min(unknown)}. Choose from: {', '.join(NAMES)}.")
print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
for name in sys.argv[1:] or NAMES:
    print(f"\n# {name}\n", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
