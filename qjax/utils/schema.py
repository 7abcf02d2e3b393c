"""The names and orders that saved sweeps are identified by, apart from the code's own names.

A change to any value here makes qjax recompute users' saved runs. `tests/test_golden.py` holds the
digests that they give.
"""

# The inputs of a traced backup: the attribute of `Pair`, and its name in an algorithm's digest.
PAIR_INPUTS = {
    "episode": "episode",
    "episodes": "episodes",
    "exponential": "exponential",
    "lower": "lower",
    "n": "n",
    "next_visits": "next_visits",
    "normal": "normal",
    "q_lower": "q_lower",
    "q_upper": "q_upper",
    "repeats": "repeats",
    "reward": "reward",
    "shared_normal": "shared_normal",
    "squared_reward": "squared_reward",
    "stage": "stage",
    "trusts": "trusts",
    "upper": "upper",
    "values": "values",
}

# The attributes that are hashed, in this order.
MDP_ATTRIBUTES = (
    "probabilities",
    "successors",
    "stage_rewards",
    "initial",
    "reward_range",
    "mask",
    "value_range",
)
ENVELOPE_ATTRIBUTES = (
    "upper",
    "lower",
    "q_upper",
    "q_lower",
    "delta",
    "reward_range",
    "value_range",
    "privacy",
)

# The stored names of the fields of a run's state, by position.
RUN_STATE_FIELDS = ("learned", "regret", "rounding", "visits", "block")
EPOCH_FIELDS = ("first", "regret", "plans", "starts", "policy")
PLANNER_STATE_FIELDS = ("counts", "cached", "final", "ceiling", "trusts")
COUNTS_FIELDS = (
    "transitions",
    "visits",
    "moments",
    "arrivals",
    "rounding",
    "half",
)  # "half" is None
REWARD_MOMENTS_FIELDS = ("sums", "squares", "sums_rounding", "squares_rounding")
Q_LEARNING_STATE_FIELDS = ("q", "rounding", "visits", "values", "policy")
GUARD_STATE_FIELDS = ("learned", "balance", "rounding", "holds", "held", "surplus", "trusts")
# Those that hold the error term of a compensated sum.
COMPENSATION_FIELDS = frozenset({"rounding", "sums_rounding", "squares_rounding"})

# Keys and parts of values in `experiment.json`, and in the cases of a piece.
OFFLINE_PHASE_KEY = "offline phase"
REWARD_COMPENSATION_KEY = "last digits of the rewards"
RANDOM_REWARDS_SUFFIX = " with random rewards"
PAPER_AGENTS_LABEL = "the paper's agents"

# Digests of the shared formulas as format 3 was released with them. Its algorithms' digests leave
# them out, so a formula enters those only once it differs from these.
FORMULA_DIGESTS = {
    "clips": "bf38d35fbbca51a3",
    "epochs": "8de210872433fcd6",
    "envelope test": "3c6edd3f22cfff70",
    "guard": "e71067202216d9a5",
    "q-learning": "de7351dfefc5ebdc",
}

# The docs tell users to filter this logger.
PRIVACY_COST_LOGGER = "qjax.logs.cost"


def format_group_name(
    label: str, rule: str, shape: tuple[int, ...], *, stationary: bool, epochs: bool, private: bool
) -> str:
    """Name a group of runs, for the record of the back end that ran it."""
    options = ", stationary" * stationary + ", in blocks" * epochs + ", private" * private
    return f"{label} under {rule} at {shape}{options}"
