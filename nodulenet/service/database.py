"""The node's SQLite file, which the queue and the outbox share."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nodulenet.core.errors import DataError, NewerFormatError

# Each script leads from one version to the next. `queue.Study` says what the columns mean.
_MIGRATIONS = (
    """
    CREATE TABLE IF NOT EXISTS studies (
        id TEXT PRIMARY KEY,
        state TEXT NOT NULL,
        arrived REAL NOT NULL,
        due REAL NOT NULL,
        version INTEGER NOT NULL DEFAULT 1,
        tries INTEGER NOT NULL DEFAULT 0,
        starts INTEGER NOT NULL DEFAULT 0,
        message TEXT NOT NULL DEFAULT '',
        patient TEXT NOT NULL DEFAULT '',
        date TEXT NOT NULL DEFAULT '',
        content TEXT NOT NULL DEFAULT '',
        has_images INTEGER NOT NULL DEFAULT 1
    );
    CREATE INDEX IF NOT EXISTS studies_by_state ON studies (state, due);
    CREATE INDEX IF NOT EXISTS studies_by_patient ON studies (patient);
    CREATE TABLE IF NOT EXISTS images (study TEXT, name TEXT, digest TEXT, PRIMARY KEY (study, name)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS deliveries (
        study TEXT,
        file TEXT,
        destination TEXT,
        state TEXT NOT NULL,
        tries INTEGER NOT NULL DEFAULT 0,
        due REAL NOT NULL DEFAULT 0,
        message TEXT NOT NULL DEFAULT '',
        PRIMARY KEY (study, file, destination)
    );
    CREATE INDEX IF NOT EXISTS deliveries_by_state ON deliveries (state, destination, due);
    """,
    """
    ALTER TABLE studies DROP COLUMN content;
    ALTER TABLE studies ADD COLUMN has_new_images INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE studies ADD COLUMN has_lost_images INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE studies ADD COLUMN transfer TEXT NOT NULL DEFAULT 'ended';
    ALTER TABLE studies ADD COLUMN needs_review INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE studies ADD COLUMN is_prior INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE studies ADD COLUMN priors_due REAL;
    ALTER TABLE studies ADD COLUMN basis TEXT NOT NULL DEFAULT '';
    ALTER TABLE studies ADD COLUMN current TEXT;
    ALTER TABLE studies ADD COLUMN offered TEXT;
    ALTER TABLE images ADD COLUMN place TEXT NOT NULL DEFAULT '';
    CREATE TABLE routes (key TEXT PRIMARY KEY, study TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE fetched (study TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE unadopted AS SELECT id AS study FROM studies;
    UPDATE studies SET
        has_new_images = state IN ('waiting', 'processing'),
        has_lost_images = NOT has_images,
        needs_review = state = 'held';
    """,
    """
    CREATE TABLE unfinished (study TEXT, series TEXT, PRIMARY KEY (study, series)) WITHOUT ROWID;
    DROP TABLE fetched;
    """,
    """
    ALTER TABLE studies ADD COLUMN patient_id TEXT NOT NULL DEFAULT '';
    ALTER TABLE studies ADD COLUMN stated_date TEXT NOT NULL DEFAULT '';
    ALTER TABLE studies ADD COLUMN unfetched TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE studies ADD COLUMN earlier TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE studies ADD COLUMN destinations TEXT;
    CREATE INDEX studies_by_patient_id ON studies (patient_id);
    CREATE TABLE requested (study TEXT PRIMARY KEY, until REAL NOT NULL) WITHOUT ROWID;
    UPDATE studies SET destinations = (
        SELECT nullif(json_group_array(DISTINCT destination), '[]') FROM deliveries WHERE study = id
    );
    UPDATE studies SET destinations = '[]' WHERE destinations IS NULL AND state IN ('done', 'failed');
    """,
)
VERSION = len(_MIGRATIONS)


class Database:
    """Safe among threads. A transaction is on the disk when it ends."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.RLock()
        self._connection = sqlite3.connect(path, check_same_thread=False)
        self._connection.row_factory = sqlite3.Row
        try:
            stored = self._connection.execute("PRAGMA user_version").fetchone()[0]
            if stored > VERSION:
                raise NewerFormatError(f"{path}: the queue has a newer format. Upgrade nodulenet.")
            # A write-ahead log needs shared memory, which a network file system does not give.
            self._connection.executescript("PRAGMA journal_mode=TRUNCATE; PRAGMA synchronous=FULL;")
            for version, script in enumerate(_MIGRATIONS[stored:], stored + 1):
                self._connection.executescript(f"BEGIN; {script} PRAGMA user_version={version}; COMMIT;")
        except sqlite3.DatabaseError as error:
            raise DataError(f"{path}: the queue cannot be opened ({error}). Restore it, or free some disk.") from error

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All or nothing."""
        with self._lock, self._connection:
            yield self._connection

    def change(self, statement: str, *values: object) -> int:
        """Returns how many rows it changed."""
        with self.transaction() as connection:
            return connection.execute(statement, values).rowcount

    def rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        """All that a query gives."""
        with self._lock:
            return self._connection.execute(query, values).fetchall()
