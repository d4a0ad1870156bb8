"""Timed cases for the bootstrap likelihood-ratio test and bootstrap standard errors.

StepMix runs one replicate, and its time is scaled up.
"""

import contextlib
import io

import numpy as np

import gapmix as gm
from benchmarks.harness import Comparison, TimedCall, get_data_path, register_case

N_REPLICATES = 99


@register_case("bootstrap_election")
def compare_bootstrap():
    from stepmix import StepMix
    from stepmix.bootstrap import bootstrap

    table = gm.read_table(get_data_path("election.csv"))[:, :12].drop_nulls()
    codes = np.column_stack([column.rank("dense").to_numpy() - 1 for column in table])
    model = gm.Mixture(3, prior_strength=0, random_state=0).fit(table)
    null_model, alternative_model = (
        StepMix(n_components, measurement="categorical", n_init=10, random_state=0, progress_bar=0).fit(codes)
        for n_components in (2, 3)
    )

    def make_stepmix_call(*peers, **options):
        def run_replicate():
            with contextlib.redirect_stdout(io.StringIO()):
                return [bootstrap(peer, codes, n_repetitions=1, progress_bar=False, **options) for peer in peers]

        return TimedCall("StepMix", run_replicate, target_speedup=50, time_multiplier=N_REPLICATES)

    def compute_standard_errors():
        return gm.analysis.standard_errors(model, table, method="bootstrap", n_bootstrap=N_REPLICATES, n_init=10)

    yield Comparison(
        TimedCall("gapmix", lambda: gm.analysis.compare(table, [3], blrt=N_REPLICATES, n_init=10, random_state=0)),
        [make_stepmix_call(null_model, alternative_model, parametric=True, sampler=null_model, identify_classes=False)],
        label="test",
    )
    yield Comparison(
        TimedCall("gapmix", compute_standard_errors), [make_stepmix_call(alternative_model)], label="standard errors"
    )
