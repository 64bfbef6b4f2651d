"""Answer questions about a SQLite file, which the model cannot change.

python examples/sql_assistant.py shop.db "Which product sold best?"
"""

import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

from toolbound import Agent, Context, ToolError, tool

MAX_ROWS = 100
MAX_SECONDS = 2.0
MAX_VALUE_BYTES = 100_000
READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, timeout=MAX_SECONDS)
    # mode=ro protects only this file: ATTACH and VACUUM INTO could still read or create others.
    db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READS else sqlite3.SQLITE_DENY)
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    # A tool's timeout abandons its thread. Only SQLite can stop the query.
    deadline = time.monotonic() + MAX_SECONDS
    db.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    return db


@tool(effect="read")
def query(ctx: Context, sql: str) -> dict[str, object]:
    """Run one SQLite SELECT. The tables and their columns are in sqlite_master.

    Args:
        sql: The statement. Long results are cut, so aggregate where you can.
    """
    try:
        with closing(connect(ctx.deps)) as db:
            cursor = db.execute(sql)
            rows = cursor.fetchmany(MAX_ROWS + 1)
    except sqlite3.Error as error:
        slow = str(error) == "interrupted"
        raise ToolError(f"The query took over {MAX_SECONDS:g} seconds." if slow else f"SQLite: {error}") from None
    return {
        "columns": [column[0] for column in cursor.description or ()],
        "rows": [[f"<{len(v)} bytes>" if isinstance(v, bytes) else v for v in row] for row in rows[:MAX_ROWS]],
        "truncated": len(rows) > MAX_ROWS,
    }


agent = Agent("claude-opus-5-5", [query], system="Answer from the database. Read its schema first.", read_only=True)

if __name__ == "__main__":
    if len(sys.argv) != 3 or not Path(sys.argv[1]).is_file():
        sys.exit("usage: sql_assistant.py EXISTING_DATABASE QUESTION")
    run = agent.run(sys.argv[2], deps=Path(sys.argv[1]))
    if run.status != "answered":
        sys.exit(f"Stopped: {run.reason}. {run.error.message if run.error else ''}")
    print(run.text)
