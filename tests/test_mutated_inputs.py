"""A short run of the fuzzer in `benchmarks.fuzz`."""

import pytest

from benchmarks import fuzz


@pytest.mark.slow
@pytest.mark.parametrize("case", fuzz.CASES)
def test_fuzz_case_returns_or_raises_input_error(case):
    assert fuzz.collect_failures(case, range(100)) == {}
