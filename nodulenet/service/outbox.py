"""What is still to be sent: a study's current revision, less what each destination has acknowledged."""

import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass

from nodulenet.core.words import StrEnum
from nodulenet.service.database import Database
from nodulenet.service.studies import Revision, State, Study

_LONGEST_PAUSE_SECONDS = 900
_MOST_DOUBLINGS = 20
_MOST_AT_ONCE = 500
_ADD = "INSERT OR IGNORE INTO deliveries (study, file, destination, state) VALUES (?, ?, ?, ?)"
_REMOVE = "DELETE FROM deliveries WHERE study = ? AND file = ? AND destination = ?"


class Delivered(StrEnum):
    """How far one object has come, with one destination."""

    PENDING = "pending"
    SENT = "sent"
    REFUSED = "refused"


@dataclass(frozen=True)
class Delivery:
    """One object for one destination."""

    study: str
    file: str
    destination: str
    state: str
    tries: int
    due: float
    message: str


def owe(tables: sqlite3.Connection, study: Study, revision: Revision | None, destinations: Sequence[str]) -> None:
    """Makes `revision` all that is owed for a study. What is no longer true never goes out."""
    files = revision.files if revision else ()
    # Should the facts return to those of the last that was offered, what was acknowledged of it is not sent again.
    remembered = study.offered.files if study.offered else ()
    for row in tables.execute("SELECT * FROM deliveries WHERE study = ?", (study.id,)).fetchall():
        is_kept = row["file"] in files or (row["file"] in remembered and row["state"] == Delivered.SENT)
        if not is_kept:
            tables.execute(_REMOVE, (study.id, row["file"], row["destination"]))
    tables.executemany(_ADD, [(study.id, file, to, Delivered.PENDING) for to in destinations for file in files])


def readdress(tables: sqlite3.Connection, study: Study) -> None:
    """After a study's destinations have changed: its current revision is owed to them, and nothing to any other."""
    for row in tables.execute(
        "SELECT * FROM deliveries WHERE study = ? AND state != ?", (study.id, Delivered.SENT)
    ).fetchall():
        if row["destination"] not in study.destinations:
            tables.execute(_REMOVE, (study.id, row["file"], row["destination"]))
    owe(tables, study, study.current, study.destinations)


class Outbox:
    """Safe among threads."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def _deliveries(self, condition: str, *values: object) -> list[Delivery]:
        return [Delivery(**row) for row in self._database.rows(f"SELECT * FROM deliveries WHERE {condition}", *values)]

    def of_study(self, study: str) -> list[Delivery]:
        """Those that are sent too."""
        return self._deliveries("study = ?", study)

    def undelivered(self) -> list[Delivery]:
        """Of all studies."""
        return self._deliveries("state IN (?, ?)", Delivered.PENDING, Delivered.REFUSED)

    def due(self, destination: str) -> list[Delivery]:
        """All that one study has for a destination. A study that is being taken up again has nothing."""
        deliveries = self._deliveries(
            "state = ? AND destination = ? AND due <= ? "
            "AND (SELECT state FROM studies WHERE id = study) IN (?, ?) ORDER BY due, rowid LIMIT ?",
            *(Delivered.PENDING, destination, time.time(), State.DONE, State.FAILED, _MOST_AT_ONCE),
        )
        return [each for each in deliveries if each.study == deliveries[0].study]

    def offer(self, study: Study) -> bool:
        """Notes, before an object goes out, that its revision may arrive. False if it is no longer the current one."""
        statement = "UPDATE studies SET offered = current WHERE id = ? AND version = ? AND state IN (?, ?)"
        return bool(self._database.change(statement, study.id, study.version, State.DONE, State.FAILED))

    def record(self, delivery: Delivery, state: Delivered, message: str) -> None:
        """One that is still pending waits twice as long as it did before."""
        due = time.time() + min(2.0 ** min(delivery.tries, _MOST_DOUBLINGS), _LONGEST_PAUSE_SECONDS)
        self._database.change(
            "UPDATE deliveries SET state = ?, message = ?, tries = tries + 1, due = ? "
            "WHERE study = ? AND file = ? AND destination = ?",
            *(state, message, due, delivery.study, delivery.file, delivery.destination),
        )
