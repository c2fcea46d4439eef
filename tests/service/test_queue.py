"""The queue, the watcher and the node's rounds, with any delays between them. The search itself is left out."""

import threading
from types import SimpleNamespace
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from nodulenet.service import queue as queue_module
from nodulenet.service.database import Database
from nodulenet.service.node import Node
from nodulenet.service.outbox import Outbox
from nodulenet.service.queue import Image, Origin, Queue
from nodulenet.service.studies import Revision, State, StudyResult
from nodulenet.service.watching import Watcher

SETTLE = 2
STEPS = st.lists(st.sampled_from(["decide", "look", "wait"]), max_size=4)


class Rounds(RuleBasedStateMachine):
    def __init__(self, folder):
        super().__init__()
        self.now, self.decisions, self.given_up = 0.0, 0, False
        self.clock = mock.patch.object(queue_module, "time", SimpleNamespace(time=lambda: self.now))
        self.clock.start()
        database = Database(":memory:")
        self.node = node = Node.__new__(Node)
        node.queue, node.outbox = Queue(database, destinations=["pacs"]), Outbox(database)
        node.settings, node.stopping = SimpleNamespace(max_tries=3, state_folder=folder), threading.Event()
        node.monitor, node.review_service, node.worker = mock.Mock(), mock.Mock(), mock.Mock(run=self.run)
        node.watcher = Watcher(SimpleNamespace(catalogue=SimpleNamespace(patients=self.patients)), node.queue, SETTLE)
        node.queue.add_image("study", Image("scan", "digest"), 0, Origin())
        self.round([], [])

    def patients(self):
        digest = str(self.decisions)
        return [SimpleNamespace(names=["study"], digest=digest, digests={"study": digest}, entries=[])]

    def run(self, study, failure=""):
        """The worker: things happen before it reads the decisions, and after."""
        self.given_up |= bool(failure)
        for step in self.before:
            getattr(self, step)()
        seen = str(self.decisions)
        for step in self.after:
            getattr(self, step)()
        return StudyResult(State.DONE, revision=Revision(content=seen, files=(seen,)), facts={"study": seen})

    @rule()
    def decide(self):
        self.decisions += 1

    @rule()
    def look(self):
        self.node.watcher.look()

    @rule()
    def wait(self):
        self.now += 3 * SETTLE

    @rule(before=STEPS, after=STEPS)
    def round(self, before, after):
        self.before, self.after = before, after
        self.node.process_one()

    @rule()
    def a_reader_who_is_always_quicker(self):
        self.decide()
        self.look()
        for _ in range(25):
            self.wait()
            self.round([], ["decide", "look"])

    @invariant()
    def is_never_given_up(self):
        assert not self.given_up

    def teardown(self):
        try:
            for _ in range(5):  # The watcher gets its turn only during a round, where it does the most harm.
                self.wait()
                self.round(["look"], ["wait", "look"])
                if self.node.queue.study("study").state == State.DONE:
                    self.look()
            assert self.node.queue.study("study").state == State.DONE
            assert [each.file for each in self.node.outbox.due("pacs")] == [str(self.decisions)]
        finally:
            self.clock.stop()


def test_every_study_settles_on_the_readers_last_decision(tmp_path):
    run_state_machine_as_test(lambda: Rounds(tmp_path), settings=settings(max_examples=40, stateful_step_count=12))
