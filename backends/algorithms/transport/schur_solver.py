"""The linear system behind both Newton's method and the derivatives of a plan.

To first order, adding x_i + y_j to the logarithm of a plan T changes its row and column sums by
the sums of T_ij (x_i + y_j). With x eliminated, y obeys a graph Laplacian on the columns.

Near a permutation, the Laplacian is made of entries far below the rounding error of the large
ones, and the weights may span the dtype's whole range. So no small quantity is computed here as
a difference of large ones, and every equation is scaled by its own diagonal entry.
"""

from typing import Any, NamedTuple

from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.constants import MIN_INVERTIBLE
from sinkspec.backends.algorithms.transport.layout import should_transpose
from sinkspec.spec.rules import MACHINE_EPSILON

# From this short side on, conjugate gradients are tried before a factorisation.
_MIN_ITERATIVE_SIZE = 128


def invert_or_zero(xp: Ops, x: Array) -> Array:
    is_present = x > MIN_INVERTIBLE[xp.get_dtype(x)]
    return xp.where(is_present, 1 / xp.where(is_present, x, 1.0), 0.0)


class _System(NamedTuple):
    """The Laplacian as a product, with a ridge and a right-hand side `(..., 1, N)`."""

    plan: Array
    minor: Array
    """`minor + major` is the plan with its rows normalised; `major` has the entries above 1/2."""
    major: Array
    rows: Array
    minor_ratio: Array
    """Each row's sum of `minor` divided by its entry of `major`."""
    minor_columns: Array
    """The column sums of the plan's minor entries."""
    degree: Array
    ridge: Array
    nullspace_weight: Array
    """1 to hold the mean of y at 0, since adding a constant changes nothing else; or 0."""
    rhs: Array


class _ConjugateGradientState(NamedTuple):
    y: Array
    residual: Array
    direction: Array
    error: Array
    steps: Array


def _get_ridge(xp: Ops, degree: Array, floor: Array) -> Array:
    """Makes the system regular where blocks of the plan exchange no mass."""
    return floor + 10 * MACHINE_EPSILON[xp.get_dtype(degree)] * degree


def _get_nullspace_constraint(xp: Ops, degree: Array, nullspace_weight: Any) -> Array:
    degree = xp.detach(degree)
    return degree * invert_or_zero(xp, xp.sum(degree, -1)) * nullspace_weight


def _multiply_system(xp: Ops, system: _System, y: Array) -> Array:
    minor_mean, major_mean = (xp.matmul(x, xp.transpose(y)) for x in (system.minor, system.major))
    major_difference = system.minor_ratio * major_mean - minor_mean
    gauge = xp.sum(_get_nullspace_constraint(xp, system.degree, system.nullspace_weight) * y, -1)
    return (
        (system.minor_columns + system.ridge) * y
        - xp.sum_over_rows(system.rows * (minor_mean + major_mean), system.minor)
        + xp.sum_over_rows(system.rows * major_difference, system.major)
        + xp.detach(system.degree) * gauge
    )


def _solve_by_factorisation(
    xp: Ops, plan: Array, conditional: Array, floor: Array, nullspace_weight: Any, rhs: Array
) -> Array:
    edge_weights = xp.sum_over_rows(plan, conditional)
    eye = xp.eye_like(edge_weights)
    edge_weights = edge_weights * (1 - eye)
    degree = xp.transpose(xp.sum(edge_weights, -1))
    diagonal = degree + _get_ridge(xp, degree, floor)
    # Symmetric scaling keeps pivoting from mixing the equations of light and heavy columns.
    scale = 1 / xp.sqrt(xp.detach(diagonal))
    gauge = _get_nullspace_constraint(xp, degree, nullspace_weight) * scale
    gauge = xp.transpose(xp.detach(degree) * scale) * gauge
    matrix = (eye * diagonal - edge_weights) * scale * xp.transpose(scale) + gauge
    return scale * xp.transpose(xp.solve_nearly_singular(matrix, xp.transpose(rhs * scale)))


def _run_conjugate_gradients(xp: Ops, given: _System) -> Array:
    """A problem that would take longer this way than by factorisation is factorised instead."""
    system = _System(*[xp.reshape(x, (-1, *xp.get_shape(x)[-2:])) for x in given])
    max_steps, machine_epsilon = (
        30 + xp.get_shape(system.plan)[-1] // 8,
        MACHINE_EPSILON[xp.get_dtype(system.plan)],
    )

    def apply_preconditioner(system: _System, residual: Array) -> Array:
        return residual / (system.degree + system.ridge)

    def get_norms(system: _System, residual: Array) -> tuple[Array, Array]:
        """The first bounds the error in the heavy columns, and the second in the light ones."""
        return xp.sum(xp.abs(residual), -1), xp.max(
            xp.abs(apply_preconditioner(system, residual)), -1
        )

    # Scaled so that squares neither overflow nor vanish.
    total, largest = get_norms(system, system.rhs)
    scale = xp.sqrt(total) * xp.sqrt(largest)
    system = system._replace(rhs=system.rhs / xp.where(scale > 0, scale, 1.0))

    def take_step(state: _ConjugateGradientState, system: _System) -> _ConjugateGradientState:
        product = _multiply_system(xp, system, state.direction)
        norm = xp.sum(state.residual * apply_preconditioner(system, state.residual), -1)
        step_length = norm / xp.sum(state.direction * product, -1)
        residual = state.residual - step_length * product
        preconditioned = apply_preconditioner(system, residual)
        pairs = zip(get_norms(system, residual), get_norms(system, system.rhs), strict=True)
        error = xp.maximum(*[current / initial for current, initial in pairs])
        return _ConjugateGradientState(
            state.y + step_length * state.direction,
            residual,
            preconditioned + xp.sum(residual * preconditioned, -1) / norm * state.direction,
            xp.where(error < 1e30, error, 1e30),  # a breakdown must not count as a solution
            state.steps + 1,
        )

    def is_unsolved(state: _ConjugateGradientState) -> Array:
        return state.error > 32 * machine_epsilon

    def factorise_unsolved(
        state: _ConjugateGradientState, system: _System
    ) -> _ConjugateGradientState:
        conditional = system.minor + system.major
        y = _solve_by_factorisation(
            xp, system.plan, conditional, system.ridge, system.nullspace_weight, system.rhs
        )
        return state._replace(y=y, error=0 * state.steps)

    initial_direction = apply_preconditioner(system, system.rhs)
    state = _ConjugateGradientState(
        0 * initial_direction,
        system.rhs,
        initial_direction,
        xp.astype(scale > 0, xp.get_dtype(scale)),
        xp.full_like(scale, 0.0),
    )
    state = xp.iterate_while(
        lambda s: is_unsolved(s) & (s.steps < max_steps), take_step, state, system
    )
    state = xp.iterate_while(is_unsolved, factorise_unsolved, state, system)
    return xp.reshape(state.y * scale, xp.get_shape(given.rhs))


class Laplacian:
    """The Laplacian of a plan `(..., M, N)`, whose unknowns `(..., 1, N)` belong to the columns."""

    def __init__(self, xp: Ops, plan: Array) -> None:
        self._xp, self.plan = xp, plan
        self.inverse_rows = invert_or_zero(xp, xp.sum(xp.detach(plan), -1))
        self.conditional = plan * self.inverse_rows
        if xp.tracks([plan]):  # in two steps, or derivatives would divide by a light row's square
            total = xp.where(self.inverse_rows > 0, xp.sum(self.conditional, -1), 1.0)
            self.inverse_rows, self.conditional = (
                self.inverse_rows / total,
                self.conditional / total,
            )

    def centre_rows(self, values: Array) -> tuple[Array, Array]:
        """`values` minus each row's mean under the plan, and that mean.

        The second pass removes the mean's rounding error, which would be all that is left of an
        entry that holds nearly the whole row.
        """
        mean = self._xp.sum(self.conditional * values, -1)
        values = values - mean
        return values - self._xp.sum(self.conditional * values, -1), mean

    def solve_system(
        self, rhs: Array, damping: Array = 0.0, may_iterate: bool = True, fixes_gauge: bool = True
    ) -> Array:
        """y such that (L + diag(damping)) y = rhs.

        A `damping` that is meant to bound y does so only without `fixes_gauge`.
        """
        xp, plan, shape = self._xp, self.plan, self._xp.get_shape(self.plan)
        columns, dtype = xp.sum(xp.detach(plan), -2), xp.get_dtype(plan)
        # `centre_rows` leaves an error of the squared machine epsilon.
        floor = damping + 1000 * MACHINE_EPSILON[dtype] ** 2 * columns + MIN_INVERTIBLE[dtype]
        floor = xp.where(columns > MIN_INVERTIBLE[dtype], floor, 1 + damping)
        y = None
        if may_iterate and None not in shape and shape[-1] >= _MIN_ITERATIVE_SIZE:
            system = self._build_system(floor, fixes_gauge)
            y = xp.solve_iteratively(
                lambda y: _multiply_system(xp, system, y),
                lambda rhs: _run_conjugate_gradients(xp, system._replace(rhs=rhs)),
                rhs,
            )
        return (
            _solve_by_factorisation(xp, plan, self.conditional, floor, float(fixes_gauge), rhs)
            if y is None
            else y
        )

    def _build_system(self, floor: Array, fixes_gauge: bool) -> _System:
        xp, rows = self._xp, self._xp.sum(self.plan, -1)
        major = xp.where(self.conditional > 0.5, self.conditional, 0.0)
        minor = self.conditional - major
        minor_sums, minor_columns = xp.sum(minor, -1), xp.sum_over_rows(rows, minor)
        degree = minor_columns - xp.sum_over_rows(rows, minor * minor)
        degree = degree + xp.sum_over_rows(rows * minor_sums, major)
        ratio = minor_sums / xp.maximum(xp.sum(major, -1), 0.5)
        ridge = _get_ridge(xp, degree, floor)
        nullspace_weight = xp.full_like(floor[..., :1], float(fixes_gauge))
        return _System(
            self.plan,
            minor,
            major,
            rows,
            ratio,
            minor_columns,
            degree,
            ridge,
            nullspace_weight,
            None,
        )


class SchurSolution(NamedTuple):
    x: Array
    y: Array
    plan_change: Array


class SchurSolver:
    """Finds x `(..., M, 1)` and y `(..., 1, N)`, by the Schur complement on the shorter side."""

    def __init__(self, xp: Ops, plan: Array) -> None:
        self._xp, self._transposed = xp, should_transpose(xp.get_shape(plan))
        self._laplacian = Laplacian(xp, xp.transpose(plan) if self._transposed else plan)

    def fit_values(self, values: Array) -> SchurSolution:
        """Solves for a change T_ij (x_i + y_j − values_ij) that preserves the plan's sums."""
        xp, laplacian = self._xp, self._laplacian
        values = xp.transpose(values) if self._transposed else values
        centred, mean = laplacian.centre_rows(values)
        y = laplacian.solve_system(xp.sum(laplacian.plan * centred, -2))
        change, shift = laplacian.centre_rows(y - centred)
        return self._restore_layout(mean - shift, y, laplacian.plan * change)

    def change_sums(self, row_change: Array, column_change: Array) -> SchurSolution:
        """Solves for a change T_ij (x_i + y_j) that has these sums."""
        xp, laplacian = self._xp, self._laplacian
        if self._transposed:
            row_change, column_change = xp.transpose(column_change), xp.transpose(row_change)
        rhs = column_change - xp.sum_over_rows(row_change, laplacian.conditional)
        # It sums to 0 except for rounding, which a plan with one heavy column would magnify.
        columns = xp.sum(xp.detach(laplacian.plan), -2)
        shares = columns / xp.maximum(xp.sum(columns, -1), MIN_INVERTIBLE[xp.get_dtype(rhs)])
        y = laplacian.solve_system(rhs - shares * xp.sum(rhs, -1))
        centred, mean = laplacian.centre_rows(y)
        change = laplacian.conditional * row_change + laplacian.plan * centred
        return self._restore_layout(row_change * laplacian.inverse_rows - mean, y, change)

    def _restore_layout(self, x: Array, y: Array, change: Array) -> SchurSolution:
        if self._transposed:
            return SchurSolution(*map(self._xp.transpose, (y, x, change)))
        return SchurSolution(x, y, change)
