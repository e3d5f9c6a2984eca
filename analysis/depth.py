"""Figure 11: do the spectra fall with depth in a trained network, while σ stays as it is?

The network is a deep version of example B.2's wide MLP. The report expects contraction from
weights of spectral norm 1, so the same function is measured in that form too. The control is the
network before training.

One RBF bandwidth serves all layers.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim, claim, spread
from analysis.drawing import CONTROL, band, panels
from analysis.study import Progress, Results, Study, stacked
from train import two_mlps

_FORMS = {"trained": "trained", "normalized": "trained, spectral norm 1", "untrained": "untrained"}
_MODES = 4


@dataclasses.dataclass(frozen=True)
class Config(two_mlps.Config):
    depth: int = 6
    learning_rate: float = 3e-3
    steps: int = 5000
    seeds: tuple[int, ...] = tuple(range(5))
    rows: int = 1000


QUICK = Config(depth=2, batch=64, steps=400, seeds=(0,), log_every=200, rows=150)


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    run = two_mlps.run_one(config, "wide", folder / "deep-mlp", progress=progress)

    def one_seed(seed: int, form: str) -> Results:
        progress(f"Routing seed {seed}, {_FORMS[form]}")
        model = run.at(0 if form == "untrained" else None, seed=seed)
        x, truth = two_mlps.sample(jax.random.key(seed), config.rows)
        found = rjax.models.capture(model, x, layers=model.hidden_layers)
        hs = np.stack([found[name] for name in model.hidden_layers])
        if form == "normalized":  # a ReLU passes a scale on, so the last layer can undo them all
            norms = [np.linalg.norm(layer.linear.kernel[...], 2) for layer in model.hidden]
            hs /= np.cumprod(norms)[:, None, None]
        depth = rjax.calculus.depth(x, list(hs), model(x), k=_MODES)
        plain = depth.unwhitened
        return {
            "unexplained": np.var(model(x) - truth) / truth.var(),
            "sigma": depth.sigma,
            "tau": depth.tau,
            "degrees": np.degrees(depth.rotation),
            "encoder": plain.encoder,
            "decoder": plain.decoder,
            "kappa": plain.kappa,
            "share_of_bound": np.max(plain.encoder[1:] / plain.encoder_bound),
        }

    return {form: stacked(one_seed(seed, form) for seed in config.seeds) for form in _FORMS}


def claims(results: Results) -> list[Claim]:
    trained, untrained = results["trained"], results["untrained"]
    nearest = np.max([each["share_of_bound"] for each in results.values()], 0)
    kappa = results["normalized"]["kappa"].max((1, 2))
    tops = np.stack([trained[side][..., 0] for side in ("encoder", "decoder")])
    ratios = tops[..., -1] / tops[..., 0]
    drift, control = (np.ptp(each["sigma"], 1).max(1) for each in (trained, untrained))
    return [
        claim(
            "Thm 5.3: a layer raises the unwhitened spectrum by at most κ",
            "a bound",
            f"with κ measured, the spectra reach {spread(nearest)} of it",
            nearest <= 1,
        ),
        claim(
            "Remark 5.5: weights of spectral norm 1 make layers contract (here ReLU, under an RBF)",
            "κ ≤ 1",
            f"the largest κ is {spread(kappa)}; as trained, {spread(trained['kappa'].max((1, 2)))}",
            kappa <= 1,
        ),
        claim(
            "Fig. 11 on a trained network: both unwhitened spectra fall with depth",
            "if its layers contract",
            f"last layer over first: encoder {spread(ratios[0])}, decoder {spread(ratios[1])}",
            (np.diff(tops) < 0).all((0, 2)),
        ),
        claim(
            "Fig. 11 on a trained network: σ does not change with depth",
            "if its layers are injective",
            f"the top {_MODES} σ move by up to {spread(drift)}; untrained {spread(control)}",
            drift < 0.02,
        ),
        claim(
            "Fig. 11: R turns from layer to layer",
            "it rotates",
            f"{spread(trained['degrees'].mean(1), 0)}° a layer; untrained "
            f"{spread(untrained['degrees'].mean(1), 0)}°",
            trained["degrees"].mean(1) > 5,
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    encoder, decoder, whitened, turns = panels(figure, 1, 4)
    for form, found in results.items():
        layers = np.arange(1, found["sigma"].shape[1] + 1)
        style = {"color": f"C{list(_FORMS).index(form)}"} | (CONTROL if form == "untrained" else {})
        band(encoder, layers, found["encoder"][..., 0], _FORMS[form], **style)
        band(decoder, layers, found["decoder"][..., 0], **style)
        if form != "normalized":  # its whitened results are those of "trained"
            band(whitened, layers, found["sigma"].mean(-1), **style)
            band(turns, layers[1:], found["degrees"], **style)
    encoder.set(title="Top singular value of C_XH", xlabel="layer", ylim=0)
    decoder.set(title="Top singular value of C_HY", xlabel="layer", ylim=0)
    whitened.set(title=f"Mean of the top {_MODES} σ", xlabel="layer")
    turns.set(title="Turn of R into each layer, degrees", xlabel="layer", ylim=0)
    for axes in (encoder, decoder, whitened, turns):
        axes.locator_params("x", integer=True)
    figure.legend(loc="outside lower center", ncols=3)


STUDY = Study("depth", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()
