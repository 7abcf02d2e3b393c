"""Plots of an envelope against V*, and of the regret bound against the measured regret."""

from collections.abc import Sequence

import jax
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from qjax import diagnostics
from qjax.backends.xla.collecting import collect
from qjax.model.mdp import MDP
from qjax.model.values import solve
from qjax.offline.envelope import Envelope, check_envelope
from qjax.offline.fitting import fit_envelope
from qjax.plot.regrets import final_regret
from qjax.plot.style import BASELINE_STYLE, create_axes, create_panels, label_axes, set_k_scale
from qjax.sweeps.result import restore_fit_options
from qjax.sweeps.seeds import derive_keys
from qjax.sweeps.stored_models import restore_model

MAX_BOUND_SEEDS = 32


def envelope(envelope: Envelope, mdp: MDP | None = None, ax: Axes | None = None) -> Axes:
    """Plot the interval of every state, stage by stage.

    Args:
        envelope: the bounds, from `fit_envelope` or `fit`.
        mdp: the environment, to mark V* too.
        ax: the axes to draw on; new ones by default.

    Returns:
        The axes that were drawn on.
    """
    check_envelope(envelope, mdp)
    ax = ax or create_axes()
    horizon, states, _ = envelope.shape
    x = (np.arange(horizon)[:, None] + 0.8 * ((np.arange(states) + 0.5) / states - 0.5)).ravel()
    lower = np.ravel(envelope.lower[:-1])
    upper = np.ravel(envelope.upper[:-1])
    ax.bar(
        x,
        height=upper - lower,
        width=0.7 / states,
        bottom=lower,
        color="C0",
        alpha=0.4,
        edgecolor="C0",
        label="Envelope",
    )
    ax.use_sticky_edges = False
    if mdp is not None:
        ax.plot(x, np.ravel(solve(mdp).v[:-1]), ".", color="0.1", label="V*")
    ax.locator_params(axis="x", integer=True)
    return label_axes(ax, "Stage (one bar for each state)", "Value")


def bound(result: xr.Dataset, axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """Plot the size of PairEff, the regret bound and the measured regret against K.

    The first two are means over the sweep's offline data sets, for up to 32 of its seeds.

    Args:
        result: the output of `sweep`.
        axes: three axes to draw on; new ones by default.

    Returns:
        The axes that were drawn on.
    """
    if result.regret.dims != ("agent", "K", "seed", "episode"):
        raise ValueError(
            f"result has dims {result.regret.dims}; expected (agent, K, seed, episode)"
        )
    if "logged_rewards" in result or "behavior_policy" in result:
        raise ValueError(
            "result was swept with logged_in, or with several values of behavior; expected one "
            "behaviour policy in the MDP itself"
        )
    result = result.sortby("K")
    mdp = restore_model(result)
    Ks = result.K.values
    mean_bound = _compute_mean_bound(result, mdp)
    axes = create_panels(3) if axes is None else axes
    pairs_ax, bound_ax, regret_ax = axes
    v, q = solve(mdp)
    exact = Envelope(upper=v, lower=v, q_upper=q, q_lower=q, reward_range=mdp.reward_range)
    optimal_pair_count = int(diagnostics.effective_pairs(mdp, exact).sum())
    pairs_ax.plot(Ks, mean_bound.effective_pairs, "o-", ms=4, label="PairEff")
    pairs_ax.axhline(optimal_pair_count, label="Optimal pairs", **BASELINE_STYLE)
    for term, style in {"total": "o-", "offline": ":", "online": "--"}.items():
        bound_ax.plot(Ks, getattr(mean_bound, term), style, ms=4, label=term.capitalize())
    bound_ax.set_yscale("log")
    for ax in (pairs_ax, bound_ax):
        set_k_scale(ax, Ks)
    label_axes(pairs_ax, "Offline episodes K", "Pairs")
    label_axes(bound_ax, "Offline episodes K", "Bound, up to constants")
    final_regret(result, regret_ax)
    return axes


def _compute_mean_bound(result: xr.Dataset, mdp: MDP) -> diagnostics.RegretBound:
    """Refit the sweep's envelopes, and average each term of the bound over seeds, as `[K]`."""
    fit_options = restore_fit_options(result)
    behavior = result.behavior.values if "behavior" in result else None
    seeds = result.seed.values[:MAX_BOUND_SEEDS]

    def compute_bound(seed: jax.Array, K: jax.Array) -> diagnostics.RegretBound:
        keys = derive_keys(seed)
        data = collect(keys.offline, mdp, K, behavior)
        fitted = fit_envelope(data, key=keys.privacy_noise, **fit_options)
        return diagnostics.regret_bound(mdp, fitted, K, int(result.episode[-1]), behavior)

    def compute_seed_bounds(K: jax.Array) -> diagnostics.RegretBound:
        return jax.vmap(compute_bound, in_axes=(0, None))(seeds, K)

    bounds = jax.jit(lambda: jax.lax.map(compute_seed_bounds, result.K.values))()
    return jax.tree.map(lambda table: np.mean(table, 1), bounds)
