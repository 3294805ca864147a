import pytest

from tests.ops.running import as_if_large, check, job_for, misaligned, normal


@pytest.mark.parametrize(("m", "n", "skew"), [(1, 3, 1), (2, 3, 5), (3001, 3, 7), (999, 21, 2), (150, 64, 4)])
def test_short_rows_are_one_run_from_any_address(m, n, skew):
    arrays = {"x": normal(m, "f16", 1), "y": normal(n, "f16", 2), "a": misaligned(normal((m, n), "f16"), skew, 0)}
    job = job_for("ger", arrays)
    assert job.config.tile.flat
    check(job, arrays)


@pytest.mark.parametrize(("m", "n"), [(1, 9001), (2, 8192), (3, 9001), (16, 4099)])
def test_a_few_long_rows_get_a_low_tile(m, n):
    job = as_if_large(job_for("ger", dtype="f16", m=m, n=n))
    assert job.config.tile.rows < 2 * m
    check(job)
