"""What the quick level, which the report runs, selects for each backend."""

import pytest

from sinkspec.backends import registry
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.selection import CaseSelection
from sinkspec.spec.signatures import SIGNATURES


@pytest.mark.parametrize("backend", registry.BUILT_IN)
@pytest.mark.parametrize("engine", ["native", "fused"])
def test_quick_level_covers_gradients_of_every_operation(backend, engine):
    selection, capabilities = CaseSelection("quick"), Executor(backend).get_capabilities()
    cases = [
        case
        for case in selection.select_cases()
        for configuration in selection.select_configurations(case, capabilities)
        if configuration.engine == engine
        and {"values", "reverse"} <= set(configuration.derivative_modes)
        and case.traits.wrt != ()
        and not case.traits.malformed
    ]
    assert {case.op for case in cases} == set(SIGNATURES)
    # Fixed sweeps would bypass the solver and its implicit derivative.
    solver_ops = {case.op for case in cases if not {"sweeps", "grad"} & set(case.options)}
    assert solver_ops >= {"sinkhorn", "align"}
