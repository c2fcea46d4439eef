"""The durable queue: studies, the images that were acknowledged, and what is still to be sent."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodulenet.base.errors import NoduleNetError

VERSION = 1
WAITING = "waiting"
PROCESSING = "processing"
HELD = "held"
DONE = "done"
SKIPPED = "skipped"
FAILED = "failed"
PENDING = "pending"
SENT = "sent"
REFUSED = "refused"
_LONGEST_PAUSE_S = 900
_SKIPPED_KEPT_S = 86400
_SCHEMA = """
CREATE TABLE IF NOT EXISTS studies (
    id TEXT PRIMARY KEY,
    state TEXT NOT NULL,
    arrived REAL NOT NULL,  -- when its last image did
    due REAL NOT NULL,
    version INTEGER NOT NULL DEFAULT 1,  -- counts changes to its images
    tries INTEGER NOT NULL DEFAULT 0,  -- that ended with the worker
    starts INTEGER NOT NULL DEFAULT 0,  -- also those that ended with the whole node
    message TEXT NOT NULL DEFAULT '',
    patient TEXT NOT NULL DEFAULT '',  -- a digest
    date TEXT NOT NULL DEFAULT '',
    content TEXT NOT NULL DEFAULT '',  -- a digest of what was last given out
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
"""


@dataclass(frozen=True)
class Verdict:
    """What came of taking a study up."""

    state: str
    message: str = ""
    patient: str = ""
    date: str = ""
    content: str = ""
    files: tuple[str, ...] = ()  # to send; none if they would say what was sent before


class Queue:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._database.row_factory = sqlite3.Row
        if self._database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
            raise NoduleNetError(f"{path}: the queue has a newer format. Upgrade nodulenet.")
        self._database.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; {_SCHEMA} PRAGMA user_version={VERSION};"
        )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database:
            yield self._database

    def _change(self, statement: str, *values: object) -> int:
        with self._transaction() as database:
            return database.execute(statement, values).rowcount

    def _rows(self, query: str, *values: object) -> list[dict[str, Any]]:
        with self._lock:
            return [dict(row) for row in self._database.execute(query, values)]

    def study(self, id: str) -> dict[str, Any] | None:
        return next(iter(self._rows("SELECT * FROM studies WHERE id = ?", id)), None)

    def studies(self, state: str | None = None) -> list[dict[str, Any]]:
        where = "WHERE state = ?" if state else ""
        return self._rows(f"SELECT * FROM studies {where} ORDER BY arrived DESC", *filter(None, [state]))

    def counts(self) -> dict[str, int]:
        return {row["state"]: row["n"] for row in self._rows("SELECT state, count(*) AS n FROM studies GROUP BY state")}

    def has_image(self, study: str, name: str, digest: str) -> bool:
        return bool(self._rows("SELECT 1 FROM images WHERE study = ? AND name = ? AND digest = ?", study, name, digest))

    def add_image(self, study: str, name: str, digest: str, settle: float) -> None:
        now = time.time()
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO images VALUES (?, ?, ?)", (study, name, digest))
            database.execute(
                "INSERT INTO studies (id, state, arrived, due) VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) DO UPDATE SET "
                "state = ?2, arrived = ?3, due = ?4, version = version + 1, tries = 0, starts = 0, has_images = 1",
                (study, WAITING, now, now + settle),
            )

    def postpone(self, study: str, settle: float) -> None:
        self._change("UPDATE studies SET due = ? WHERE id = ? AND state = ?", time.time() + settle, study, WAITING)

    def release_taken(self) -> None:
        """For when nothing is being processed, though a kill or a fault has left it written so."""
        self._change("UPDATE studies SET state = ? WHERE state = ?", WAITING, PROCESSING)

    def take(self) -> dict[str, Any] | None:
        """The study that has been settled for longest."""
        with self._transaction() as database:
            query = "SELECT * FROM studies WHERE state = ? AND due <= ? ORDER BY due LIMIT 1"
            if row := database.execute(query, (WAITING, time.time())).fetchone():
                database.execute(
                    "UPDATE studies SET state = ?, starts = starts + 1 WHERE id = ?", (PROCESSING, row["id"])
                )
        return dict(row) if row else None

    def put_back(self, study: dict[str, Any], message: str, counts: bool = True, pause: float = 0) -> None:
        self._change(
            "UPDATE studies SET state = ?, tries = tries + ?, starts = starts - 1, message = ?, due = ? "
            "WHERE id = ? AND version = ?",
            *(WAITING, counts, message, time.time() + pause, study["id"], study["version"]),
        )

    def finish(self, study: dict[str, Any], verdict: Verdict, destinations: Sequence[str]) -> bool:
        """False, with nothing changed, if more images have come meanwhile: the study is then waiting again."""
        with self._transaction() as database:
            changed = database.execute(
                "UPDATE studies SET state = ?, message = ?, patient = ?, date = ?, content = ?, tries = 0, starts = 0 "
                "WHERE id = ? AND version = ?",
                (
                    *(verdict.state, verdict.message, verdict.patient, verdict.date),
                    *(verdict.content or study["content"], study["id"], study["version"]),
                ),
            ).rowcount
            if changed and verdict.files:
                database.execute("DELETE FROM deliveries WHERE study = ?", (study["id"],))
                rows = [
                    (study["id"], file, destination, PENDING) for destination in destinations for file in verdict.files
                ]
                database.executemany(
                    "INSERT INTO deliveries (study, file, destination, state) VALUES (?, ?, ?, ?)", rows
                )
        return bool(changed)

    def retry(self, id: str) -> None:
        """Takes it up again if its images are still there, and sends at once what was not delivered."""
        with self._transaction() as database:
            database.execute(
                "UPDATE studies SET state = ?, due = 0, tries = 0, starts = 0 "
                "WHERE id = ? AND has_images AND state != ?",
                (WAITING, id, PROCESSING),
            )
            database.execute(
                "UPDATE deliveries SET state = ?, due = 0, tries = 0 WHERE study = ? AND state != ?",
                (PENDING, id, SENT),
            )

    def reopen(self, id: str, settle: float) -> None:
        """Something that its result rests on has changed, so also a verdict that is under way is void."""
        statement = "UPDATE studies SET state = ?, due = ?, version = version + 1 WHERE id = ? AND has_images"
        self._change(statement, WAITING, time.time() + settle, id)

    def redirect(self, destinations: Sequence[str]) -> None:
        """What is owed to a destination that is no longer set, as after a slip in its port, goes to those that are."""
        for row in (row for row in self.deliveries() if destinations and row["destination"] not in destinations):
            with self._transaction() as database:
                database.executemany(
                    "INSERT OR IGNORE INTO deliveries (study, file, destination, state) VALUES (?, ?, ?, ?)",
                    [(row["study"], row["file"], destination, PENDING) for destination in destinations],
                )
                statement = (
                    "DELETE FROM deliveries WHERE study = :study AND file = :file AND destination = :destination"
                )
                database.execute(statement, row)

    def later_studies(self, patient: str, date: str) -> list[dict[str, Any]]:
        return (
            self._rows("SELECT * FROM studies WHERE patient = ? AND date > ?", patient, date)
            if patient and date
            else []
        )

    def earlier_studies(self, patient: str, date: str) -> list[dict[str, Any]]:
        """The newest first."""
        query = (
            "SELECT * FROM studies WHERE patient = ? AND date != '' AND date < ? AND state IN (?, ?) ORDER BY date DESC"
        )
        return self._rows(query, patient, date, DONE, HELD) if patient else []

    def deliveries(self, study: str | None = None) -> list[dict[str, Any]]:
        """One study's; or of all studies, those that are not sent."""
        if study:
            return self._rows("SELECT * FROM deliveries WHERE study = ?", study)
        return self._rows("SELECT * FROM deliveries WHERE state IN (?, ?)", PENDING, REFUSED)

    def due_deliveries(self, destination: str) -> list[dict[str, Any]]:
        """All that one study has for a destination."""
        query = (
            "SELECT * FROM deliveries WHERE state = ? AND destination = ? AND due <= ? ORDER BY due, rowid LIMIT 500"
        )
        rows = self._rows(query, PENDING, destination, time.time())
        return [row for row in rows if row["study"] == rows[0]["study"]]

    def record_delivery(self, delivery: dict[str, Any], state: str, message: str) -> None:
        """One that is still pending waits twice as long as it did before."""
        due = time.time() + min(2.0 ** min(delivery["tries"], 20), _LONGEST_PAUSE_S)
        self._change(
            "UPDATE deliveries SET state = ?, message = ?, tries = tries + 1, due = ? "
            "WHERE study = ? AND file = ? AND destination = ?",
            *(state, message, due, delivery["study"], delivery["file"], delivery["destination"]),
        )

    def expired(self, seconds: float) -> list[str]:
        """Studies whose images are older than that, and that have no work left. Skipped ones go sooner."""
        query = (
            "SELECT id FROM studies WHERE has_images "
            "AND (arrived < ? AND state IN (?, ?) OR arrived < ? AND state = ?) "
            "AND id NOT IN (SELECT study FROM deliveries WHERE state = ?)"
        )
        usual = time.time() - seconds
        sooner = time.time() - min(seconds, _SKIPPED_KEPT_S)
        return [row["id"] for row in self._rows(query, usual, DONE, FAILED, sooner, SKIPPED, PENDING)]

    def forget_images(self, id: str) -> bool:
        """False if work has come up for it since it expired."""
        with self._transaction() as database:
            statement = "UPDATE studies SET has_images = 0 WHERE id = ? AND state IN (?, ?, ?)"
            if is_idle := database.execute(statement, (id, DONE, SKIPPED, FAILED)).rowcount:
                database.execute("DELETE FROM images WHERE study = ?", (id,))
        return bool(is_idle)
