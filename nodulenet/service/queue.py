"""The durable queue: studies, and the images that were acknowledged."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nodulenet.service.database import Database
from nodulenet.service.outbox import Delivered, owe
from nodulenet.service.studies import State, Study, StudyResult, Transfer, basis_of

DAY_SECONDS = 86400
_PRIORS_AWAITED_SECONDS = 120  # After that a study goes ahead, and is compared once they come.


class Image(NamedTuple):
    """One that was stored."""

    name: str  # of its file
    digest: str  # of its bytes
    place: str = ""  # a digest of its series and its number there


class Queue:
    """Safe among threads."""

    def __init__(self, database: Database, asks_for_priors: bool = False) -> None:
        self._database = database
        self._asks_for_priors = asks_for_priors
        self._being_fetched: set[str] = set()  # No fetch outlives the node.

    def _studies(self, condition: str, *values: object) -> list[Study]:
        return list(map(Study.of, self._database.rows(f"SELECT * FROM studies WHERE {condition}", *values)))

    def study(self, id: str) -> Study | None:
        """None if there is none."""
        return next(iter(self._studies("id = ?", id)), None)

    def studies(self, state: State | None = None) -> list[Study]:
        """The newest first."""
        return self._studies("state = coalesce(?, state) ORDER BY arrived DESC", state)

    def counts(self) -> dict[str, int]:
        """By state."""
        return dict(map(tuple, self._database.rows("SELECT state, count(*) FROM studies GROUP BY state")))

    def dates(self, ids: Collection[str]) -> dict[str, str]:
        """Of those that are studies here."""
        return {id: study.date for id in ids if (study := self.study(id))}

    def image(self, study: str, name: str) -> Image | None:
        """The one that is stored under that name."""
        rows = self._database.rows("SELECT name, digest, place FROM images WHERE study = ? AND name = ?", study, name)
        return Image(*rows[0]) if rows else None

    def routed(self, key: str) -> str | None:
        """The study that images with that key have gone to."""
        return next((row["study"] for row in self._database.rows("SELECT study FROM routes WHERE key = ?", key)), None)

    def _note_sent(self, study: str, settle: float) -> None:
        """A prior that someone sends is from then on a study like any other."""
        if study not in self._being_fetched:
            self._database.change(
                "UPDATE studies SET is_prior = 0, priors_due = ?, state = ?, due = ?, version = version + 1 "
                "WHERE id = ? AND is_prior",
                *(0 if self._asks_for_priors else None, State.WAITING, time.time() + settle, study),
            )

    def add_image(self, study: str, image: Image, settle: float, series: str = "", keys: Sequence[str] = ()) -> None:
        """The study waits again. Later images with one of the `keys` belong to it.

        An image that is not a whole scan names its `series`, which is then unfinished until its sender ends it.
        """
        now = time.time()
        transfer = Transfer.UNFINISHED if series else Transfer.ENDED
        self._note_sent(study, settle)
        is_prior = study in self._being_fetched
        priors_due = 0 if self._asks_for_priors and not is_prior else None
        with self._database.transaction() as tables:
            if series:
                tables.execute("INSERT OR IGNORE INTO unfinished VALUES (?, ?)", (study, series))
            tables.execute("INSERT OR REPLACE INTO images VALUES (?, ?, ?, ?)", (study, *image))
            tables.executemany("INSERT OR IGNORE INTO routes VALUES (?, ?)", [(key, study) for key in keys])
            tables.execute(
                "INSERT INTO studies (id, state, arrived, due, transfer, is_prior, priors_due) "
                "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (id) DO UPDATE SET "
                "state = ?2, arrived = ?3, due = ?4, transfer = ?5, version = version + 1, tries = 0, starts = 0, "
                "has_images = 1, has_new_images = 1",
                (study, State.WAITING, now, now + settle, transfer, is_prior, priors_due),
            )

    def note_repeat(self, study: str, settle: float) -> None:
        """For an image that is there already. Those that are missing may follow it, and it is how a PACS retries."""
        self._note_sent(study, settle)
        self._database.change(
            "UPDATE studies SET state = ?1, due = ?2 + ?3, arrived = ?2, has_new_images = has_new_images OR state = ?5 "
            "WHERE id = ?4 AND state IN (?1, ?5)",
            *(State.WAITING, time.time(), settle, study, State.FAILED),
        )

    def end_transfer(self, study: str, series: Collection[str], transfer: Transfer, settle: float) -> None:
        """The sender of these `series` has closed the connection in good order. That ends no other series."""
        with self._database.transaction() as tables:
            tables.executemany("DELETE FROM unfinished WHERE study = ? AND series = ?", [(study, s) for s in series])
            tables.execute(
                "UPDATE studies SET transfer = ?, state = ?, due = min(due, arrived + ?), version = version + 1, "
                "has_new_images = 1 WHERE id = ? AND transfer = ? AND (has_new_images OR state = ?) "
                "AND NOT EXISTS (SELECT 1 FROM unfinished WHERE study = id)",
                (transfer, State.WAITING, settle, study, Transfer.UNFINISHED, State.FAILED),
            )

    def note_settled(self) -> None:
        """Of studies that came image by image, and that have been quiet for long enough."""
        statement = "UPDATE studies SET transfer = ? WHERE state = ? AND transfer = ? AND due <= ?"
        self._database.change(statement, Transfer.ENDED, State.WAITING, Transfer.BY_THE_IMAGE, time.time())

    def resume(self, settle: float) -> None:
        """At a start. While the node was down, quiet said nothing."""
        self._database.change(
            "UPDATE studies SET transfer = ?1, due = ?2 + ?3, arrived = ?2 WHERE state = ?4 AND transfer != ?5",
            *(Transfer.UNFINISHED, time.time(), settle, State.WAITING, Transfer.ENDED),
        )
        if not self._asks_for_priors:
            self._database.change("UPDATE studies SET priors_due = NULL WHERE priors_due IS NOT NULL")

    def release_taken(self) -> None:
        """For when nothing is being processed, though a kill or a fault has left it written so."""
        self._database.change("UPDATE studies SET state = ? WHERE state = ?", State.WAITING, State.PROCESSING)

    def take(self) -> Study | None:
        """The study that has been settled for longest."""
        now = time.time()
        with self._database.transaction() as tables:
            condition = "state = ? AND due <= ? AND (priors_due IS NOT 0 OR due < ?) ORDER BY due LIMIT 1"
            study = next(iter(self._studies(condition, State.WAITING, now, now - _PRIORS_AWAITED_SECONDS)), None)
            if study:
                statement = "UPDATE studies SET state = ?, starts = starts + 1 WHERE id = ?"
                tables.execute(statement, (State.PROCESSING, study.id))
        return study

    def put_back(self, study: Study, message: str, counts: bool = True, pause: float = 0) -> None:
        """A study that was taken, and has no verdict yet."""
        self._database.change(
            "UPDATE studies SET state = ?, tries = tries + ?, starts = starts - 1, message = ?, due = ? "
            "WHERE id = ? AND version = ?",
            *(State.WAITING, counts, message, time.time() + pause, study.id, study.version),
        )

    def finish(self, study: Study, study_result: StudyResult, destinations: Sequence[str]) -> bool:
        """False, with nothing changed, if more images have come meanwhile: the study is then waiting again."""
        date = study_result.date or study.date
        basis = basis_of(study.id, study_result.facts, self.dates(study_result.facts) | {study.id: date})
        with self._database.transaction() as tables:
            is_current = tables.execute(
                "UPDATE studies SET state = ?, message = ?, patient = ?, date = ?, basis = ?, current = ?, tries = 0, "
                "starts = 0, has_new_images = 0, has_lost_images = ?, needs_review = ? WHERE id = ? AND version = ?",
                (
                    *(study_result.state, study_result.message, study_result.patient or study.patient, date, basis),
                    study_result.revision and study_result.revision.model_dump_json(),
                    study.has_lost_images and not study_result.is_searched,
                    study.needs_review or study_result.state == State.HELD,
                    *(study.id, study.version),
                ),
            ).rowcount
            if is_current and (study_result.revision is None or study_result.revision != study.current):
                owe(tables, study, study_result.revision, destinations)
        return bool(is_current)

    def retry(self, id: str) -> None:
        """Searches it again if its images are still there, as they are, and sends at once what was not delivered."""
        with self._database.transaction() as tables:
            tables.execute(
                "UPDATE studies SET state = ?, due = 0, tries = 0, starts = 0, transfer = ?, is_prior = 0, "
                "has_new_images = has_new_images OR state IN (?, ?) WHERE id = ? AND has_images AND state != ?",
                (State.WAITING, Transfer.ENDED, State.FAILED, State.SKIPPED, id, State.PROCESSING),
            )
            tables.execute("DELETE FROM unfinished WHERE study = ?", (id,))
            statement = "UPDATE deliveries SET state = ?, due = 0, tries = 0 WHERE study = ? AND state != ?"
            tables.execute(statement, (Delivered.PENDING, id, Delivered.SENT))

    def reopen(self, id: str, pause: float) -> None:
        """A fact that its result rests on has changed, so also a verdict that is under way is void."""
        statement = "UPDATE studies SET state = ?, due = ?, version = version + 1 WHERE id = ? AND NOT has_new_images"
        self._database.change(statement, State.WAITING, time.time() + pause, id)

    def release_held(self) -> None:
        """From now on the settings alone say what is held."""
        with self._database.transaction() as tables:
            tables.execute("UPDATE studies SET needs_review = 0")
            tables.execute("UPDATE studies SET state = ?, due = 0 WHERE state = ?", (State.WAITING, State.HELD))

    def wanting_priors(self) -> Study | None:
        """The next study whose priors are to be asked for."""
        return next(iter(self._studies("priors_due <= ? ORDER BY priors_due, arrived LIMIT 1", time.time())), None)

    @contextmanager
    def fetching(self, id: str) -> Iterator[None]:
        """The images of that study that come meanwhile are ones that the node has asked for."""
        self._being_fetched.add(id)
        try:
            yield
        finally:
            self._being_fetched.discard(id)

    def note_priors(self, id: str, again_at: float | None) -> None:
        """The priors that have come are taken up first."""
        with self._database.transaction() as tables:
            tables.execute("UPDATE studies SET priors_due = ? WHERE id = ?", (again_at, id))
            tables.execute(
                "UPDATE studies SET due = 0 WHERE is_prior AND has_new_images AND state = ?", (State.WAITING,)
            )

    def expired(self, seconds: float) -> list[str]:
        """Studies whose images are older than that, and that have no work left. Skipped ones go sooner."""
        query = (
            "SELECT id FROM studies WHERE has_images "
            "AND (arrived < ? AND state IN (?, ?) OR arrived < ? AND state = ?) "
            "AND id NOT IN (SELECT study FROM deliveries WHERE state = ?)"
        )
        usual = time.time() - seconds
        sooner = time.time() - min(seconds, DAY_SECONDS)
        rows = self._database.rows(query, usual, State.DONE, State.FAILED, sooner, State.SKIPPED, Delivered.PENDING)
        return [row["id"] for row in rows]

    def forget_images(self, id: str) -> bool:
        """False if work has come up for it since it expired."""
        with self._database.transaction() as tables:
            statement = "UPDATE studies SET has_images = 0, has_lost_images = 1 WHERE id = ? AND state IN (?, ?, ?)"
            if is_idle := tables.execute(statement, (id, State.DONE, State.SKIPPED, State.FAILED)).rowcount:
                tables.execute("DELETE FROM images WHERE study = ?", (id,))
                tables.execute("DELETE FROM unfinished WHERE study = ?", (id,))
        return bool(is_idle)
