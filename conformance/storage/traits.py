"""The traits of a case, which the manifest of test vectors stores with each entry."""

from dataclasses import dataclass

from sinkspec.conformance.storage.codec import declare_field
from sinkspec.spec.variants import AddedConstant


@dataclass(frozen=True)
class Traits:
    """How a call is made and checked, beyond its arguments."""

    wrt: tuple[str, ...] | None = None
    """The arguments whose derivatives are well determined, if not all are. The derivatives in the
    others need only be finite. Empty for a case without derivatives."""
    potentials: bool = False
    """Whether f and g are well enough determined for their derivatives to be checked."""
    plan_only: bool = declare_field(optional=True, default=False)
    """Whether only the plan has a cotangent, so that the values' gradients cannot mask its own."""
    pointwise: bool = declare_field(optional=True, default=False)
    """Whether derivatives in the weights count equally at each point, rather than by weight."""
    layout: str | None = None
    """ "strided", "transposed" or "read-only"."""
    context: str | None = None
    """One of the driver's `contexts`."""
    malformed: bool = False
    """Whether the specification rejects the shapes or options, which a port need not validate."""
    exhausts_max_iter: bool = declare_field("gives_up", default=False)
    max_iterations: int | None = None
    """An upper bound on the reported iteration count."""
    isolated: bool = False
    """Whether the first problem must have the same plan in a batch of copies of itself."""
    column_first: bool = declare_field(optional=True, default=False)
    """Whether a port's sweeps update the columns before the rows."""
    half_sweep: bool = declare_field(optional=True, default=False)
    """Whether a port updates its first side once more after its sweeps."""
    starts_from_weights: bool = declare_field(optional=True, default=False)
    """Whether a port's initial scaling is the weights, rather than 1."""
    added_constant: AddedConstant | None = declare_field(omit_if_none=True)
    """What a port is declared to add in its updates."""
