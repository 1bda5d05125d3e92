from types import SimpleNamespace

from wsi_pipeline.runner.workers.placement import ATTEMPTS, Placement


def tasks(count, overlaps):
    return [SimpleNamespace(number=number, overlaps=overlaps) for number in range(count)]


def dealt(placement, workers, expected=0):
    return [(ticket.task.number, worker) for ticket, worker in placement.deal(dict.fromkeys(workers, 1), expected)]


def test_idle_workers_come_first_and_each_holds_three_at_most():
    assert dealt(Placement(tasks(20, True)), "ab") == list(enumerate("ababab"))


def test_the_last_tasks_are_not_hoarded():
    assert dealt(Placement(tasks(5, True)), "ab") == list(enumerate("aba"))
    assert dealt(Placement(tasks(6, True)), "a", expected=8) == [(0, "a")]


def test_a_task_that_does_not_overlap_neither_joins_nor_is_joined():
    assert dealt(Placement(tasks(1, False) + tasks(9, True)), "a") == [(0, "a")]
    assert dealt(Placement(tasks(1, True) + tasks(9, False)), "a") == [(0, "a")]


def test_a_dead_workers_tasks_go_first_and_alone():
    placement = Placement(tasks(20, True))
    assert len(dealt(placement, "a")) == 3 and placement.lose("a") == []
    assert dealt(placement, "bcde") == [*enumerate("bcde"), (4, "e"), (5, "e")]
    for _ in range(ATTEMPTS - 2):
        assert placement.lose("b") == [] and dealt(placement, "b") == [(0, "b")]
    assert [ticket.task.number for ticket in placement.lose("b")] == [0]
