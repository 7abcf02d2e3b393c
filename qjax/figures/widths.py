"""How the envelope narrows as more episodes are logged."""

import jax
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from rich.table import Table

import qjax
from qjax import diagnostics, envs
from qjax.figures.base import Options, Reproduction, build_table
from qjax.plot.style import BASELINE_STYLE, label_axes
from qjax.sweeps import summary
from qjax.sweeps.result import get_provenance
from qjax.sweeps.seeds import derive_keys

KS = np.linspace(1_000, 100_000, 25).astype(np.int32)
SEED_COUNT = 256
STAGE = 2


class Widths(Reproduction):
    def __init__(self, options: Options) -> None:
        mdp = envs.layered(42, horizon=4, states=3, actions=3, stage_rewards=(0, 1))

        def measure_widths(key: jax.Array, K: jax.Array) -> jax.Array:
            envelope = qjax.fit_envelope(qjax.collect(key, mdp, K), rule=options.rule)
            return jax.numpy.append(
                diagnostics.widths(envelope)[STAGE], diagnostics.ranges(envelope)[STAGE]
            )

        seeds = np.arange(options.seeds or SEED_COUNT)
        keys = jax.vmap(lambda seed: derive_keys(seed).offline)(seeds)
        sizes = jax.lax.map(lambda K: jax.vmap(measure_widths, (0, None))(keys, K), KS)
        quantities = [*(f"width_{state}" for state in range(mdp.shape[1])), "range"]
        self.result = xr.Dataset(
            {
                "size": (("K", "seed", "quantity"), np.asarray(sizes)),
                "true_range": np.ptp(np.asarray(qjax.solve(mdp).v[STAGE])),
            },
            coords={"K": KS, "seed": seeds, "quantity": quantities},
            attrs={**get_provenance(), "rule": options.rule, "stage": STAGE},
        )

    def draw_figure(self) -> Figure:
        figure = Figure((4.6, 3.2), layout="constrained")
        ax = figure.subplots()
        sizes = self.result["size"]
        labels = [*(f"Width D of state {state}" for state in range(3)), "Range R"]
        for label, quantity in zip(labels, sizes.transpose("quantity", ...), strict=True):
            (line,) = ax.plot(KS, quantity.mean("seed"), label=label)
            low, high = quantity.quantile([0.025, 0.975], "seed")
            ax.fill_between(
                KS,
                low,
                high,
                color=line.get_color(),
                alpha=0.2,
                linewidth=0,
            )
        ax.axhline(float(self.result.true_range), label="Range of V*", **BASELINE_STYLE)
        ax.set_ylim(0)
        label_axes(ax, "Offline episodes K", f"At stage {STAGE}")
        return figure

    def build_dataframe(self) -> pd.DataFrame:
        return summary.summarize_seeds(self.result["size"]).to_dataframe().reset_index()

    def build_report(self) -> Table:
        means = self.result["size"].mean("seed").isel(K=slice(None, None, 6)).to_pandas()
        title = f"At stage {STAGE}, where V* has range {float(self.result.true_range):.6f}"
        return build_table(title, pd.DataFrame(means), "{:.3f}")
