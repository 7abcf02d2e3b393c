"""Regret over a billion episodes, on log-log axes, beside the shape of its bound."""

import jax
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from rich.table import Table

from qjax import diagnostics, envs, plot
from qjax.backends.xla.collecting import collect
from qjax.figures.base import Options, Reproduction, build_table
from qjax.model.mdp import MDP
from qjax.offline.fitting import fit_envelope
from qjax.plot.style import label_axes
from qjax.sweeps import summary
from qjax.sweeps.seeds import derive_keys

SHAPES = ((4, 3, 3), (10, 20, 3))
RULES = ["paper", "sharp"]
KS = [10**power for power in range(4, 10)]
SEED_COUNT = 10
EPISODES = 10**9
REPLAN = 0.01


class Rates(Reproduction):
    """It compares both `RULES`, and ignores `options.rule`."""

    def __init__(self, options: Options) -> None:
        mdps = {str(shape): envs.layered(42, *shape) for shape in SHAPES}
        result = options.run_sweep(
            mdps,
            ["ucbvi", "q_shaping"],
            KS,
            default_seeds=SEED_COUNT,
            default_episodes=EPISODES,
            default_replan=REPLAN,
            rule=RULES,
            checkpoints="log",
        )
        bounds = [_compute_bound(mdp, result.episode.values) for mdp in mdps.values()]
        self.result = result.assign(regret_bound=(("mdp", "K", "episode"), np.array(bounds)))

    def draw_figure(self) -> Figure:
        figure = Figure((10.5, 9.0), layout="constrained")
        for name, axes in zip(self.result.mdp.values, figure.subplots(len(SHAPES), 3), strict=True):
            mdp_result = self.result.sel(mdp=name, drop=True)
            max_regret = max(float(mdp_result.regret.max()), 1)
            for ax, rule in zip(axes, RULES, strict=False):
                plot.regret(mdp_result.sel(rule=rule, drop=True), ax, loglog=True)
                ax.set_ylim(min(max_regret / 1e3, 1), 2 * max_regret)
                ax.set_title(f"(H, S, A) = {name}, rule {rule}", loc="left", fontsize="medium")
            colours = [line.get_color() for line in axes[0].get_lines()][-len(KS) :]
            for K, colour in zip(KS, colours, strict=False):
                bound = mdp_result.regret_bound.sel(K=K)
                axes[2].loglog(mdp_result.episode, bound, color=colour, label=f"K = {K:,}")
            axes[2].set_title("Regret bound: slope ½", loc="left", fontsize="medium")
            axes[2].set_xmargin(0)
            label_axes(axes[2], "Online episodes", "Bound, up to constants")
        return figure

    def build_dataframe(self) -> pd.DataFrame:
        curves = summary.summarize_curves(self.result).assign(
            late_slope=summary.late_slope(self.result), regret_bound=self.result.regret_bound
        )
        return curves.to_dataframe().reset_index()

    def build_report(self) -> Table:
        final = summary.final_regret(self.result)["mean"]
        table = xr.Dataset({"regret": final, "late slope": summary.late_slope(self.result)})
        rows = table.to_dataframe().reset_index()
        rows = rows[(rows.agent != "ucbvi") | (rows["K"] == KS[0])]
        rows["K"] = [
            "" if agent == "ucbvi" else f"{K:,}" for agent, K in rows[["agent", "K"]].values
        ]
        title = f"After {self.result.attrs['episodes']:,} episodes"
        return build_table(title, rows.set_index(["mdp", "rule", "agent", "K"]), "{:,.2f}")


def _compute_bound(mdp: MDP, episodes: np.ndarray) -> jax.Array:
    """Compute the regret bound `[K, episode]`, for seed 0's envelope under rule `paper`."""

    def compute_total(K: jax.Array) -> jax.Array:
        envelope = fit_envelope(collect(derive_keys(0).offline, mdp, K))
        return jax.vmap(lambda T: diagnostics.regret_bound(mdp, envelope, K, T).total)(episodes)

    return jax.lax.map(compute_total, np.int32(KS))
