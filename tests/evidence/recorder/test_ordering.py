"""The orders of arrival that sockets cannot be made to produce on demand."""

import random

import pytest

from kvaudit.evidence.recorder.source import Tally
from kvaudit.evidence.recorder.subscriber import OrderedWriter


class Recorder:
    def __init__(self):
        self.kept, self.written, self.tally = {}, [], Tally()
        self.ordering = OrderedWriter(
            lambda *batch: self.written.append(batch), self.fetch, self.tally
        )

    def fetch(self, first):
        return {sequence: payload for sequence, payload in self.kept.items() if sequence >= first}


@pytest.mark.parametrize("seed", range(5))
def test_whatever_is_lost_or_late_every_run_is_written_once_and_in_order(seed):
    chance = random.Random(seed)
    for _ in range(200):
        recorder, published = Recorder(), []
        for run in range(3):
            recorder.kept, on_the_wire = {}, []
            recorder.ordering.reconnected = True
            for sequence in range(chance.randint(1, 6)):
                batch = (sequence, b"%d/%d" % (run, sequence))
                recorder.kept.update([batch])
                published.append(batch)
                if chance.random() < 0.6:
                    on_the_wire.append(batch)
                if chance.random() < 0.3:
                    recorder.ordering.catch_up()
                while on_the_wire and chance.random() < 0.5:
                    recorder.ordering.take(*on_the_wire.pop(0))
            for batch in on_the_wire:
                recorder.ordering.take(*batch)
            recorder.ordering.catch_up()
        assert recorder.written == published
        assert (recorder.tally.restarts, recorder.tally.missing) == (2, 0)
        assert not recorder.ordering.contradicted


def test_a_run_that_repeats_the_last_one_byte_for_byte_is_kept():
    recorder, run = Recorder(), [(0, b"a"), (1, b"b")]
    for batch in run * 2:
        recorder.ordering.take(*batch)
    assert recorder.written == run * 2


@pytest.mark.parametrize("length", [2, 9])
def test_another_ranks_replay_socket_fills_no_gap(length):
    recorder = Recorder()
    recorder.kept = dict.fromkeys(range(length), b"theirs")
    recorder.ordering.take(0, b"ours")
    recorder.ordering.take(4, b"ours too")
    recorder.ordering.catch_up()
    assert recorder.written == [(0, b"ours"), (4, b"ours too")]
    assert recorder.ordering.contradicted == (length > 4)
