"""The results of `evaluate` and `validate`."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax import Array
from jaxtyping import Bool, Float, Int

from rjax.numerics.backend import eager, xp
from rjax.numerics.pytree import pytree, show
from rjax.routing import advice
from rjax.routing.results import CCA, Routing, advice_to_show, by_mode, require_single

SIGNIFICANCE = 0.05


@pytree
class Evaluation:
    """Held-out evidence for each mode.

    Attributes:
        encoder, decoder: The Pearson correlation of uⱼ with wⱼ, and of w̃ₖ with vₖ.
        p_encoder, p_decoder: One-sided permutation p-values. They never fall with the mode's
            number, so the significant modes are the first few.
        testable_encoder, testable_decoder: False for a mode that is constant on these rows, as
            under a delta kernel on unseen inputs; its correlation and p-value are NaN. Also False
            for a place above the rank, which has correlation 0 and p-value 1.
        serial: The rows were tested by shifts, unasked: neighbours are alike, or sequences few.
        repeats: How many rows were found to repeat others, and so count for no more evidence.
    """

    encoder: Float[Array, " k1"]
    decoder: Float[Array, " k2"]
    p_encoder: Float[Array, " k1"]
    p_decoder: Float[Array, " k2"]
    testable_encoder: Bool[Array, " k1"]
    testable_decoder: Bool[Array, " k2"]
    serial: Bool[Array, ""]
    repeats: Int[Array, ""]

    def __repr__(self) -> str:
        shown = {n: getattr(self, n) for n in ("encoder", "p_encoder", "decoder", "p_decoder")}
        return show(type(self).__name__, **shown, **advice_to_show(self, self.serial))

    def advice(self) -> list[str]:
        """What to know before reading one concrete result: the command's warnings, in Python.

        Returns:
            A sentence or two for each thing, with its remedy: dependence that was found among the
            rows; and from `validate`, the routing's own advice and modes that do not hold up.
        """
        return advice.spelled(self.sentences())

    def sentences(self, names: Sequence[str] = "xhy") -> Iterator[str]:
        """The advice before its options are spelled, with these names for the views."""
        require_single("advice", self.serial)
        return advice.about_dependence(self.serial, self.repeats)

    @eager
    def significant(self, *, level: float = SIGNIFICANCE) -> tuple[Array, Array]:
        """Which modes hold up.

        Args:
            level: The largest p-value that counts.

        Returns:
            A mask for the encoder's modes, and one for the decoder's.
        """
        return xp.asarray(self.p_encoder) <= level, xp.asarray(self.p_decoder) <= level

    def table(self) -> list[dict[str, Any]]:
        """The evidence as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `mode`, with `encoder`, `p_encoder`, `decoder` and `p_decoder`.
        """
        names = "encoder", "p_encoder", "decoder", "p_decoder"
        return by_mode({name: getattr(self, name) for name in names})


@pytree
class Validation(Evaluation):
    """An `Evaluation`, with the routing that was tested and the positions of each part's rows.

    Positions count the rows as they were given, flattened. Padding, the gaps between stretches and
    some repeats are in neither part, unless the rows were traced: then they have weight 0.
    """

    routing: Routing
    fitted_rows: Int[Array, " fitted"]
    held_out_rows: Int[Array, " held_out"]

    __repr__ = Evaluation.__repr__

    def sentences(self, names: Sequence[str] = "xhy") -> Iterator[str]:
        """The advice before its options are spelled, with these names for the views."""
        routing, (encoder, decoder) = self.routing, self.significant()
        yield from routing.sentences(names)
        yield from Evaluation.sentences(self)
        yield from advice.about_coverage(routing.coverage, routing.sigma, decoder)
        yield from advice.about_evidence("encoder", routing.sigma, self.testable_encoder, encoder)
        yield from advice.about_evidence("decoder", routing.tau, self.testable_decoder, decoder)

    def table(self) -> list[dict[str, Any]]:
        """The routing and its evidence as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `mode`, with the columns of `Summary.table` and `Evaluation.table`.
        """
        parts = zip(self.routing.table(), Evaluation.table(self), strict=True)
        return [fitted | held_out for fitted, held_out in parts]


@pytree
class PairEvaluation:
    """Held-out evidence for each mode of a `cca`. The fields follow those of `Evaluation`."""

    correlations: Float[Array, " k"]
    p_values: Float[Array, " k"]
    testable: Bool[Array, " k"]
    serial: Bool[Array, ""]
    repeats: Int[Array, ""]

    def __repr__(self) -> str:
        shown = {"correlations": self.correlations, "p_values": self.p_values}
        return show(type(self).__name__, **shown, **advice_to_show(self, self.serial))

    @eager
    def significant(self, *, level: float = SIGNIFICANCE) -> Array:
        """Which modes hold up.

        Args:
            level: The largest p-value that counts.

        Returns:
            A mask for the modes.
        """
        return xp.asarray(self.p_values) <= level

    def advice(self) -> list[str]:
        """What to know before reading one concrete result.

        Returns:
            Sentences, as from `Evaluation.advice`.
        """
        require_single("advice", self.serial)
        return advice.spelled(advice.about_dependence(self.serial, self.repeats))

    def table(self) -> list[dict[str, Any]]:
        """The evidence as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `mode`, with its `correlation` and `p_value`.
        """
        return by_mode({"correlation": self.correlations, "p_value": self.p_values})


@pytree
class PairValidation(PairEvaluation):
    """A `PairEvaluation`, with the `cca` that was tested and the positions of each part's rows."""

    cca: CCA
    fitted_rows: Int[Array, " fitted"]
    held_out_rows: Int[Array, " held_out"]

    __repr__ = PairEvaluation.__repr__

    def advice(self) -> list[str]:
        """What to know before reading one concrete result.

        Returns:
            The advice on the fit, and that on its test.
        """
        given = self.cca.correlations, self.testable, self.significant()
        tested = advice.spelled(advice.about_evidence("pair", *given))
        return [*self.cca.advice(), *PairEvaluation.advice(self), *tested]
