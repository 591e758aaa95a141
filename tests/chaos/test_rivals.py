import pytest
from hypothesis import Phase, given, seed, settings

from airflow_llm_batch.store.log import Log
from tests.chaos.histories import check, histories
from tests.support.memory_service import Jobs

BATCHES, HISTORIES_IN_A_BATCH = 10, 100


def explore(examples, number):
    @seed(number)
    @settings(max_examples=examples, derandomize=False, phases=[Phase.generate], report_multiple_bugs=False)
    @given(histories)
    def run(history):
        check(history)

    run()


def test_a_sample_of_rival_histories_keeps_the_promises():
    explore(15, 0)


@pytest.mark.chaos
@pytest.mark.parametrize("number", range(1, BATCHES + 1))
def test_rival_histories_keep_the_promises(number):
    explore(HISTORIES_IN_A_BATCH, number)


def test_the_histories_catch_a_log_with_no_conflict_check(monkeypatch):
    commit = Log.commit

    def append_regardless(log, entry):
        while not commit(log, entry):
            pass
        return True

    monkeypatch.setattr(Log, "commit", append_regardless)
    with pytest.raises(AssertionError, match="bought twice"):
        explore(200, 0)


def test_the_histories_catch_a_driver_that_never_finds_a_job_by_name(monkeypatch):
    monkeypatch.setattr(Jobs, "find", lambda *_: None)
    with pytest.raises(AssertionError, match="orphan"):
        explore(200, 0)
