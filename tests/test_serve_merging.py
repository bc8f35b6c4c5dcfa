"""Adding up several processes, and reading their files at any moment."""

import os
import random
from array import array

import pytest

from llmtrace._serve import record, snapshot
from llmtrace._serve.snapshot import Exemplar, Series, Snapshot, merge, remains
from llmtrace._sinks import catalog
from llmtrace._sinks.status import Status, Waterfall

unix_only = pytest.mark.skipif(os.name != "posix", reason="workers share only on Unix")

BREAKER = ("b", "true")


def process(*series, requests=()):
    return Snapshot(list(series), Status(requests=tuple(requests)), processes=1)


def stage(total, exemplars=()):
    counts = [1.0] + [0.0] * len(catalog.SECONDS_BUCKETS)
    return Series(catalog.STAGE.name, ("s", "stage"), [*counts, total], list(exemplars))


def request(unix_time, *flags):
    return Waterfall("t", "r", "name", unix_time, 1.0, "ok", (), flags)


def test_gauges_add_up_or_take_the_worst_and_die_with_their_process():
    workers = [
        process(
            Series(catalog.IN_FLIGHT.name, ("p", "m"), [calls]),
            Series(catalog.BREAKER_STATE.name, BREAKER, [state]),
        )
        for calls, state in [(2, 1), (3, 2)]
    ]
    assert [series.cells for series in merge(workers).series] == [[5], [2]]
    assert [series.cells for series in merge([workers[0], remains(workers[1])]).series] == [
        [2],
        [1],
    ]


def test_a_sum_is_the_same_to_the_last_bit_whichever_workers_have_died():
    draw = random.Random(1)
    for _ in range(100):
        workers = [process(stage(draw.random() * 10 ** draw.randint(-3, 7))) for _ in range(6)]
        expected = merge(workers).series
        draw.shuffle(workers)
        dead = draw.randint(1, 5)
        assert merge([merge(workers[:dead]), *workers[dead:]]).series == expected


def test_each_bucket_keeps_its_newest_exemplar():
    old, new, other = Exemplar(1, 0, "a", 0), Exemplar(3, 0, "b", 0), Exemplar(2, 1, "c", 0)
    [series] = merge([process(stage(1, [new])), process(stage(1, [old, other]))]).series
    assert set(series.exemplars) == {new, other}


def test_requests_are_bounded_and_ordinary_ones_push_out_no_failure():
    flagged = [request(n, "failed") for n in range(80)]
    ordinary = [request(n) for n in range(100, 200)]
    kept = merge([process(requests=flagged), process(requests=ordinary)]).status.requests
    newest = flagged[-snapshot.MAX_FLAGGED_REQUESTS :] + ordinary[-snapshot.MAX_ORDINARY_REQUESTS :]
    assert list(kept) == newest


def test_series_of_another_version_are_left_out():
    strangers = [
        Series("llmtrace_unheard_of", (), [1]),
        Series(catalog.STAGE.name, ("s", "stage"), [1, 1]),
        Series(catalog.CALLS.name, ("too few",), [1]),
    ]
    assert merge([process(*strangers, stage(2))]).series == [stage(2)]


@unix_only
def test_a_name_that_is_not_unicode_does_not_cost_the_status(tmp_path):
    writer = record.Record(tmp_path / "record")
    writer.write_notes(process(requests=[Waterfall("t", "r", "caf\udce9", 1, 1, "ok", ())]))
    writer.close()
    assert [kept.name for kept in record.read(writer.path).status.requests] == ["caf?"]


@unix_only
def test_a_record_that_is_half_written_gives_only_whole_series(tmp_path):
    writer = record.Record(tmp_path / "whole")
    for n in range(3):
        writer.place("name", (f"line\nbreak {n}",), array("d", [0, 7]))[0] += n
    writer.write_notes(process(requests=[request(1)]))
    writer.close()
    whole = record.read(writer.path)
    assert [series.cells for series in whole.series] == [[0, 7], [1, 7], [2, 7]]
    assert whole.status.requests == (request(1),)

    written = writer.path.read_bytes()[:200]
    for length in range(len(written)):
        (tmp_path / "part").write_bytes(written[:length])
        found = record.read(tmp_path / "part").series
        assert found == whole.series[: len(found)]
