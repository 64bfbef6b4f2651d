"""The tables. A new journal runs every migration, and an old journal runs the ones that it lacks.

| Table           | One row for each                                          |
|-----------------|-----------------------------------------------------------|
| `conversations` | conversation. Its row is the lock on its runs and ledger  |
| `runs`          | run: its place in the tree, its lease, and a summary      |
| `entries`       | step of a run                                             |
| `marks`         | row of a conversation's ledger                            |
| `redactions`    | step in which sensitive fields or their values were found |
| `wholes`        | result that was cut, so that no run is loaded with it     |
| `tallies`       | run, and each model and tool in it: figures for `stats`   |
| `queue`         | request that waits for its turn in a conversation         |
| `inbox`         | joined message or late result                             |
| `notices`       | notice that is still to be delivered                      |
| `news`          | message between processes, for half a minute              |
| `rates`         | use of a rate or a cap, while it is in its window         |
| `erased`        | run that was erased: only its number and when it began    |
"""

from collections.abc import Callable

from toolbound._journal.database import Execute
from toolbound._journal.upgrade import complete_ledgers, gather_conversations, index_conversations

# The words that the databases spell differently.
Dialect = dict[str, str]


def _execute_all(execute: Execute, dialect: Dialect, *statements: str) -> None:
    for statement in statements:
        execute(statement.format_map(dialect), [])


def _format_1(execute: Execute, dialect: Dialect) -> None:
    _execute_all(
        execute,
        dialect,
        """CREATE TABLE runs (
            n {key}, id TEXT NOT NULL UNIQUE, caller TEXT,
            status TEXT NOT NULL, reason TEXT, created {real} NOT NULL, updated {real} NOT NULL,
            rounds INTEGER NOT NULL DEFAULT 0, tokens {big} NOT NULL DEFAULT 0,
            owner TEXT, epoch INTEGER NOT NULL DEFAULT 0, cancel INTEGER NOT NULL DEFAULT 0)""",
        "CREATE TABLE entries (run {big} NOT NULL, seq INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (run, seq))",
        "CREATE INDEX runs_by_status ON runs (status, n)",
        "CREATE INDEX runs_by_caller ON runs (caller, n)",
        "CREATE INDEX runs_to_cancel ON runs (n) WHERE cancel = 1",
    )


def _format_2(execute: Execute, dialect: Dialect) -> None:
    _execute_all(
        execute,
        dialect,
        # The old release checks the format only when it connects. All its write transactions use the column `n`, so
        # this rename makes them fail instead of corrupting the journal. Never name a column `n` again.
        "ALTER TABLE runs RENAME COLUMN n TO number",
        "ALTER TABLE runs ADD COLUMN conversation {big}",
        "ALTER TABLE runs ADD COLUMN parent {big}",
        "ALTER TABLE runs ADD COLUMN has_base INTEGER NOT NULL DEFAULT 0",
        # Its order in the conversation. A run that was overtaken while it waited gets a new one when it goes on.
        # It is 0 for a queued run that has not started.
        "ALTER TABLE runs ADD COLUMN position {big}",
        "ALTER TABLE runs ADD COLUMN expires {real}",
        "ALTER TABLE runs ADD COLUMN unsettled INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN tenant TEXT",
        "UPDATE runs SET status = 'decided', reason = NULL WHERE reason = 'decided'",
        "CREATE TABLE conversations (number {key}, id TEXT NOT NULL UNIQUE, caller TEXT, tenant TEXT)",
        """CREATE TABLE marks (
            conversation {big} NOT NULL, kind TEXT NOT NULL, subject TEXT NOT NULL,
            run {big} NOT NULL, call_id TEXT NOT NULL,
            PRIMARY KEY (conversation, kind, subject, run, call_id)) {only_key}""",
        "CREATE TABLE queue (number {key}, ticket TEXT NOT NULL, conversation TEXT NOT NULL, owner TEXT NOT NULL)",
        "CREATE INDEX queue_by_conversation ON queue (conversation, number)",
        """CREATE TABLE inbox (
            number {key}, conversation {big} NOT NULL, body TEXT NOT NULL, reader {big},
            name TEXT, request TEXT, arrived {big} NOT NULL DEFAULT 0)""",
        "CREATE INDEX inbox_by_conversation ON inbox (conversation, reader)",
        """CREATE TABLE rates (
            caller TEXT NOT NULL, subject TEXT NOT NULL, turn {big} NOT NULL,
            ticket TEXT NOT NULL, until {real} NOT NULL, PRIMARY KEY (caller, subject, turn)) {only_key}""",
        "CREATE INDEX rates_by_ticket ON rates (ticket)",
        "CREATE INDEX rates_to_expire ON rates (until)",
        """CREATE TABLE news (
            number {key}, at {real} NOT NULL, sender TEXT NOT NULL, is_wish INTEGER NOT NULL, body TEXT NOT NULL)""",
        "CREATE INDEX news_to_expire ON news (at)",
        # `nanodollars` is null if the cost is not known. `microseconds` is a list of times, with spaces between them.
        """CREATE TABLE tallies (
            run {big} NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
            rounds INTEGER NOT NULL, calls INTEGER NOT NULL, failures INTEGER NOT NULL, unsettled INTEGER NOT NULL,
            input_tokens {big} NOT NULL, output_tokens {big} NOT NULL,
            cache_creation_input_tokens {big} NOT NULL, cache_read_input_tokens {big} NOT NULL,
            nanodollars {big}, microseconds TEXT NOT NULL, PRIMARY KEY (run, kind, name)) {only_key}""",
        "CREATE INDEX runs_by_conversation ON runs (conversation, number)",
        "CREATE INDEX runs_by_position ON runs (conversation, position)",
        "CREATE INDEX runs_by_tenant ON runs (tenant, number) WHERE tenant IS NOT NULL",
        "CREATE INDEX runs_by_tenant_and_caller ON runs (tenant, caller, number) WHERE tenant IS NOT NULL",
        "CREATE INDEX runs_at_work ON runs (conversation, status)",
        "CREATE INDEX runs_to_expire ON runs (expires) WHERE expires IS NOT NULL",
        "CREATE INDEX runs_unsettled ON runs (number) WHERE unsettled > 0",
    )


def _format_3(execute: Execute, dialect: Dialect) -> None:
    _execute_all(
        execute,
        dialect,
        # As above: the old release can neither read a run nor append to one without these two. Never reuse their names.
        "ALTER TABLE runs RENAME COLUMN has_base TO has_checkpoint",
        "ALTER TABLE runs RENAME COLUMN cancel TO must_stop",
        # Nor can it erase a conversation without this one. Its `prune` would take the record of an unsettled write.
        "ALTER TABLE news RENAME COLUMN is_wish TO is_subscription",
        "ALTER TABLE runs ADD COLUMN agent TEXT",
        "ALTER TABLE runs ADD COLUMN version TEXT",
        # In both tables, the last run whose ending the user could know of when they sent the message.
        "ALTER TABLE runs ADD COLUMN heard {big}",
        "ALTER TABLE inbox ADD COLUMN heard {big}",
        "ALTER TABLE tallies ADD COLUMN sent_back INTEGER NOT NULL DEFAULT 0",
        # A queued run, for a request that no process waits for.
        "ALTER TABLE queue ADD COLUMN run {big}",
        # For each setting that the run's first entry leaves out, the run whose first entry has it. It is JSON.
        "ALTER TABLE runs ADD COLUMN settings_from TEXT",
        # The run is on another branch: the conversation's last run does not descend from it.
        "ALTER TABLE runs ADD COLUMN is_aside INTEGER NOT NULL DEFAULT 0",
        # The run's cost when it last ended or began to wait, as in its tally.
        "ALTER TABLE runs ADD COLUMN nanodollars {big}",
        # See `searching.Indexed`.
        "ALTER TABLE runs ADD COLUMN unindexed {big} NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN words TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE runs ADD COLUMN caption TEXT",
        # The outcomes that the calls have, as a sum of `reading.OUTCOME_BITS`.
        "ALTER TABLE tallies ADD COLUMN outcomes INTEGER NOT NULL DEFAULT 0",
        # Decimals as text. `total` adds up the uses of a limit so far, and `run` is set for the use of a cap.
        "ALTER TABLE rates ADD COLUMN amount TEXT NOT NULL DEFAULT '1'",
        "ALTER TABLE rates ADD COLUMN total TEXT",
        "ALTER TABLE rates ADD COLUMN run {big}",
        "UPDATE rates SET total = CAST(turn AS TEXT)",
        "CREATE INDEX runs_aside ON runs (conversation, is_aside) WHERE is_aside = 1",
        "CREATE INDEX marks_written ON marks (conversation, kind, run) WHERE kind = 'written'",
        """CREATE TABLE wholes (
            conversation {big} NOT NULL, call_id TEXT NOT NULL, run {big} NOT NULL,
            is_complete INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (conversation, call_id, run))""",
        """CREATE TABLE redactions (
            conversation {big} NOT NULL, number INTEGER NOT NULL, at {real} NOT NULL, body TEXT NOT NULL,
            PRIMARY KEY (conversation, number)) {only_key}""",
        # `ticket` and `owner` are those of the lease under which a process is delivering it.
        """CREATE TABLE notices (
            id TEXT PRIMARY KEY, run {big} NOT NULL, call_id TEXT NOT NULL, kind TEXT NOT NULL,
            created {real} NOT NULL, due {real} NOT NULL, attempts INTEGER NOT NULL DEFAULT 0,
            ticket TEXT, owner TEXT) {only_key}""",
        "CREATE INDEX notices_by_run ON notices (run, call_id)",
        """CREATE TABLE erased (
            number {big} NOT NULL, created {real} NOT NULL, PRIMARY KEY (number, created)) {only_key}""",
    )


_MIGRATIONS: tuple[Callable[[Execute, Dialect], None], ...] = (_format_1, _format_2, _format_3)
FORMAT = len(_MIGRATIONS)
APPLICATION_ID = int.from_bytes(b"tlbd")


def create_tables(execute: Execute, dialect: Dialect, version: int) -> None:
    """Make the empty tables of a format, which may be an older one."""
    for migration in _MIGRATIONS[:version]:
        migration(execute, dialect)


def migrate(execute: Execute, dialect: Dialect, found: int) -> None:
    """Migrate the tables from format `found`. This is one transaction, so a crash leaves the old format intact."""
    for migration in _MIGRATIONS[found:]:
        migration(execute, dialect)
    # The rows come after all the tables, since the code that converts them knows only the newest.
    if found == 1:
        gather_conversations(execute)
    if found:
        complete_ledgers(execute)
        index_conversations(execute)


def label_file(execute: Execute, version: int = FORMAT) -> None:
    """Say in a SQLite file's header that it is a journal, and of which format."""
    execute(f"PRAGMA application_id = {APPLICATION_ID}", [])
    execute(f"PRAGMA user_version = {version}", [])
