"""The durable queue: studies, and the images that were acknowledged."""

import json
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from nodulenet.service.database import Database
from nodulenet.service.outbox import Delivered, owe, readdress
from nodulenet.service.peers import UnansweredError
from nodulenet.service.studies import EarlierStudy, State, Study, StudyResult, Transfer, basis_of

DAY_SECONDS = 86400
_PRIORS_AWAITED_SECONDS = 120  # After that a study goes ahead, and is compared once they come.


class Image(NamedTuple):
    """One that was stored."""

    name: str  # of its file
    digest: str  # of its bytes
    place: str = ""  # a digest of its series and its number there


class Origin(NamedTuple):
    """What a DICOM image says of where it belongs."""

    series: str = ""  # a digest
    keys: Sequence[str] = ()  # Later images with one of these belong to the same study.
    patient_id: str = ""  # a digest
    date: str = ""


class Queue:
    """Safe among threads."""

    def __init__(self, database: Database, asks_for_priors: bool = False, destinations: Sequence[str] = ()) -> None:
        self._database = database
        self._asks_for_priors = asks_for_priors
        self._destinations = json.dumps(list(destinations))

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

    def _is_requested(self, study: str) -> bool:
        return bool(self._database.rows("SELECT 1 FROM requested WHERE study = ? AND until > ?", study, time.time()))

    def _note_sent(self, study: str, settle: float) -> None:
        """A study that someone sends is for today's destinations, and a prior is from then on like any other."""
        if not self._is_requested(study):
            if (known := self.study(study)) and list(known.destinations) != json.loads(self._destinations):
                self._address_to_all("id = ?", study)
            self._database.change(
                "UPDATE studies SET is_prior = 0, priors_due = ?, state = ?, due = ?, version = version + 1 "
                "WHERE id = ? AND is_prior",
                *(0 if self._asks_for_priors else None, State.WAITING, time.time() + settle, study),
            )

    def add_image(self, study: str, image: Image, settle: float, origin: Origin) -> None:
        """The study waits again. The image's series, if it has one, is unfinished until its sender ends it."""
        series, keys, patient_id, date = origin
        now = time.time()
        transfer = Transfer.UNFINISHED if series else Transfer.ENDED
        self._note_sent(study, settle)
        is_prior = self._is_requested(study)
        priors_due = 0 if self._asks_for_priors and not is_prior else None
        with self._database.transaction() as tables:
            if series:
                tables.execute("INSERT OR IGNORE INTO unfinished VALUES (?, ?)", (study, series))
            tables.execute("INSERT OR REPLACE INTO images VALUES (?, ?, ?, ?)", (study, *image))
            tables.executemany("INSERT OR IGNORE INTO routes VALUES (?, ?)", [(key, study) for key in keys])
            tables.execute(
                "INSERT INTO studies "
                "(id, state, arrived, due, transfer, is_prior, priors_due, patient_id, stated_date, destinations) "
                "VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) ON CONFLICT (id) DO UPDATE SET "
                "state = ?2, arrived = ?3, due = ?4, transfer = ?5, version = version + 1, tries = 0, starts = 0, "
                "has_images = 1, has_new_images = 1, patient_id = ?8, stated_date = ?9",
                (
                    study,
                    State.WAITING,
                    now,
                    now + settle,
                    transfer,
                    is_prior,
                    priors_due,
                    patient_id,
                    date,
                    self._destinations,
                ),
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
        # Before version 4 of the queue, a study that had not gone out yet did not say where it was to go.
        self._database.change("UPDATE studies SET destinations = ? WHERE destinations IS NULL", self._destinations)

    def _address_to_all(self, condition: str, *values: object) -> None:
        with self._database.transaction() as tables:
            tables.execute(f"UPDATE studies SET destinations = ? WHERE {condition}", (self._destinations, *values))
            for study in self._studies(condition, *values):
                readdress(tables, study)

    def send_backlog(self) -> None:
        """Every result whose objects the node still has goes to today's destinations, in place of the earlier ones."""
        self._address_to_all("has_images OR id IN (SELECT study FROM deliveries WHERE state != ?)", Delivered.SENT)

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
                study = replace(study, earlier=self._earlier_than(study))
                tables.execute("UPDATE studies SET earlier = ? WHERE id = ?", (json.dumps(study.earlier), study.id))
        return study

    def _earlier_than(self, study: Study) -> tuple[EarlierStudy, ...]:
        condition = "patient_id = ? AND patient_id != '' AND stated_date < ? AND (state = ? OR date != '') ORDER BY id"
        others = self._studies(condition, study.patient_id, study.stated_date, State.FAILED)
        return tuple(EarlierStudy(each.id, each.stated_date, each.state == State.FAILED) for each in others)

    def _take_up_again(self, id: str) -> None:
        """For a change in its priors. A study that has no result has nothing to say of them."""
        self._database.change(
            "UPDATE studies SET state = ?1, version = version + 1, starts = 0 WHERE id = ?2 "
            "AND (state IN (?3, ?4) OR state = ?5 AND has_images AND NOT is_prior)",
            *(State.WAITING, id, State.PROCESSING, State.HELD, State.DONE),
        )

    def put_back(self, study: Study, message: str, counts: bool = True, pause: float = 0) -> None:
        """A study that was taken, and has no verdict yet."""
        self._database.change(
            "UPDATE studies SET state = ?, tries = tries + ?, starts = starts - 1, message = ?, due = ? "
            "WHERE id = ? AND version = ?",
            *(State.WAITING, counts, message, time.time() + pause, study.id, study.version),
        )

    def finish(self, study: Study, study_result: StudyResult) -> bool:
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
                (addressed,) = self._studies("id = ?", study.id)  # It may have been sent again meanwhile.
                owe(tables, study, study_result.revision, addressed.destinations)
        for later in self._studies(
            "patient_id = ? AND patient_id != '' AND stated_date > ?", study.patient_id, study.stated_date
        ):
            if later.earlier != self._earlier_than(later):
                self._take_up_again(later.id)
        return bool(is_current)

    def retry(self, id: str) -> None:
        """Searches it again if its images are still there, as they are, and sends at once what was not delivered."""
        with self._database.transaction() as tables:
            tables.execute(
                "UPDATE studies SET state = ?, due = 0, tries = 0, starts = 0, transfer = ?, "
                "has_new_images = has_new_images OR state IN (?, ?) WHERE id = ? AND has_images AND state != ?",
                (State.WAITING, Transfer.ENDED, State.FAILED, State.SKIPPED, id, State.PROCESSING),
            )
            tables.execute("DELETE FROM unfinished WHERE study = ?", (id,))
            statement = "UPDATE deliveries SET state = ?, due = 0, tries = 0 WHERE study = ? AND state != ?"
            tables.execute(statement, (Delivered.PENDING, id, Delivered.SENT))

    def reopen(self, id: str, pause: float) -> None:
        """A fact that its result rests on has changed, so a verdict under way is void. That is no failed try."""
        self._database.change(
            "UPDATE studies SET state = ?, due = ?, version = version + 1, starts = 0 "
            "WHERE id = ? AND NOT has_new_images",
            *(State.WAITING, time.time() + pause, id),
        )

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
        """The images of that study that come meanwhile are ones that the node has asked for.

        If the archive never says that it is done, that holds for a day, since it may go on even after a restart.
        """
        was_requested = self._is_requested(id)
        self._database.change("INSERT OR REPLACE INTO requested VALUES (?, ?)", id, time.time() + DAY_SECONDS)
        has_ended = True
        try:
            yield
        except UnansweredError:
            has_ended = False
            raise
        finally:
            if has_ended and not was_requested:
                self._database.change("DELETE FROM requested WHERE study = ?", id)

    def hurry(self, id: str) -> None:
        """A prior that has come is taken up first."""
        self._database.change("UPDATE studies SET due = 0 WHERE id = ? AND state = ?", id, State.WAITING)

    def note_priors(self, study: Study, unfetched: Sequence[str], again_at: float | None) -> None:
        """With the reasons why some have not come."""
        statement = "UPDATE studies SET priors_due = ?, unfetched = ? WHERE id = ?"
        self._database.change(statement, again_at, json.dumps(unfetched), study.id)
        if tuple(unfetched) != study.unfetched:
            self._take_up_again(study.id)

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
