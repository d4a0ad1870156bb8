"""Classic probability problems, solved by Monte Carlo simulation. The tests compare each with its exact solution."""

import numpy as np

import gapmix as gm
from gapmix.distributions import Dirichlet

estimate = gm.montecarlo.estimate

POLL_COUNTS = [30, 27, 20, 15, 8]
LADDERS = {1: 38, 4: 14, 9: 31, 21: 42, 28: 84, 36: 44, 51: 67, 71: 91, 80: 100}
SNAKES = {16: 6, 47: 26, 49: 11, 56: 53, 62: 19, 64: 60, 87: 24, 93: 73, 95: 75, 98: 78}
# The square on which a move to each square ends.
BOARD = np.array([(LADDERS | SNAKES).get(square, square) for square in range(101)])


def estimate_two_dice(**options):
    """Estimate the probability that two dice sum to 7."""
    return estimate(lambda rng, size: rng.integers(1, 7, (2, size)), lambda dice: dice[0] + dice[1] == 7, **options)


def estimate_poll_leader(**options):
    """Estimate each party's posterior probability of leading among all voters, after a poll of 100."""
    posterior = Dirichlet(np.ones(5)).update_multinomial(POLL_COUNTS)
    return estimate(
        lambda rng, size: posterior.sample(size, random_state=rng),
        lambda proportions: proportions == proportions.max(axis=1, keepdims=True),
        **options,
    )


def estimate_beta_tail(a=8, b=4, **options):
    """Estimate P(Beta(a, b) > 0.7)."""
    return estimate(lambda rng, size: rng.beta(a, b, size), lambda values: values > 0.7, **options)


def make_game_sampler(start_square=0):
    """Return a sampler of the number of turns in snakes and ladders. A roll past square 100 forfeits the turn."""

    def sample_turn_counts(rng, size):
        turn_counts = np.zeros(size)
        active_games = np.arange(size)
        squares = np.full(size, start_square)
        while len(active_games):
            destinations = squares + rng.integers(1, 7, len(active_games))
            squares = BOARD[np.where(destinations > 100, squares, destinations)]
            turn_counts[active_games] += 1
            active_games, squares = active_games[squares < 100], squares[squares < 100]
        return turn_counts

    return sample_turn_counts


def estimate_long_game(**options):
    """Estimate P(over 100 turns | over 50 turns)."""
    return estimate(make_game_sampler(), lambda turns: turns > 100, given=lambda turns: turns > 50, **options)


def estimate_bootstrap_inclusion(n_rows=200, **options):
    """Estimate the probability that the first of `n_rows` rows is in a bootstrap sample."""
    return estimate(
        lambda rng, size: rng.integers(n_rows, size=(size, n_rows)), lambda rows: (rows == 0).any(axis=1), **options
    )


if __name__ == "__main__":
    print("Two dice sum to 7:", estimate_two_dice())
    print("Each party leads:", estimate_poll_leader().value.round(3))
    print("Beta(8, 4) > 0.7:", estimate_beta_tail(tol=0.0005))
    print("Turns from the start:", estimate(make_game_sampler()))
    print("Turns from square 29:", estimate(make_game_sampler(29)))
    print("Over 100 turns, given over 50:", estimate_long_game())
    print("A row is in a bootstrap sample:", estimate_bootstrap_inclusion())
