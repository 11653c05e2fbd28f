"""Identifies a port: infers a convention from probes, and then verifies it on the core cases."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sinkspec.conformance.cases import Case
from sinkspec.conformance.conventions.description import describe_arguments
from sinkspec.conformance.diagnosis import count_causes
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution.implementation_process import ImplementationProcess
from sinkspec.conformance.identification import accuracy_inference, search
from sinkspec.conformance.identification.declarations import Declarations
from sinkspec.conformance.identification.domain_inference import infer_domain
from sinkspec.conformance.identification.iteration_inference import infer_iteration
from sinkspec.conformance.identification.prober import Evidence, Inference, Prober
from sinkspec.conformance.identification.signatures import (
    Parameter,
    assign_parameter,
    get_value,
    read_parameters,
)
from sinkspec.conformance.port_inputs import select_port_cases
from sinkspec.conformance.ports import Port, PortTester
from sinkspec.conformance.runner import ProgressCallback
from sinkspec.conformance.selection import CaseSelection, require_choice
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.check_results import Outcome, TestResult
from sinkspec.conformance.storage.convention import Convention, Deviations
from sinkspec.spec.signatures import SIGNATURES
from sinkspec.spec.variants import MAX_ADDED_CONSTANT

PROBE_TIMEOUT = 10.0
# For a function that does not publish its parameters.
_MAX_POSITIONAL_COUNT = 4


@dataclass
class Identification:
    convention: Convention
    """The one that fits, or else the nearest."""
    causes: list[str] = field(default_factory=list)
    """Why it does not fit. Empty if it does."""
    notes: list[str] = field(default_factory=list)
    declarations: list[str] = field(default_factory=list)
    """What only the user may declare, as KEY=VALUE, to accept one of the causes."""


def identify_port(
    source: str,
    framework: str,
    op: str | None = None,
    declarations: Sequence[str] = (),
    timeout: float = PROBE_TIMEOUT,
    progress: ProgressCallback | None = None,
) -> Identification:
    """Finds the convention of a port. `declarations` are those of `--declare`.

    Raises:
        CannotRunError: The port cannot be loaded, or cannot be called in any way that was tried.
        ConventionError: A declaration is invalid.
    """
    port, parsed = Port(source, op or "sinkhorn", framework), Declarations(declarations)
    with ImplementationProcess(framework, "cpu", timeout, source) as host:
        return identify_on_host(host, port, op, parsed, progress)


def identify_on_host(
    host: ImplementationProcess,
    port: Port,
    op: str | None,
    declarations: Declarations,
    progress: ProgressCallback | None = None,
) -> Identification:
    if op := op or declarations.get_value("op"):
        require_choice("op", op, list(SIGNATURES))
    prober = Prober(host, declarations)
    with np.errstate(all="ignore"):
        name, parameter_lists = port.source.rpartition(":")[2], _list_parameters(host, declarations)
        inference = search.search_conventions(prober, name, search.list_ops(op), parameter_lists)
        if inference is None:
            raise CannotRunError(_explain_uncallable_port(prober))
        inference.convention = replace(inference.convention, framework=port.framework)
        convention = inference.convention
        cases = select_port_cases(CaseSelection("core", convention.op), convention)
        identification = _complete_inference(prober, inference, cases)
    if not identification.causes:
        _verify_convention(host, port, identification, cases, progress)
    _withdraw_undeclared_constant(identification, declarations)
    if identification.causes:
        _blame_small_parameter(prober, port, identification, cases)
    return identification


def _blame_small_parameter(
    prober: Prober, port: Port, identification: Identification, cases: Sequence[Case]
) -> None:
    """Finds a parameter such as eps=1e-6 that is added in a way for which there is no model."""
    convention = identification.convention
    # With a threshold of 0, a loop without a count might never end.
    if convention.signature.is_transport and not convention.iteration.sweeps:
        return
    for parameter in prober.parameters:
        value = get_value(convention, parameter)
        if type(value) is float and 0 < value <= MAX_ADDED_CONSTANT:
            trial = Identification(assign_parameter(convention, parameter, constant=0.0))
            _verify_convention(prober.host, port, trial, cases, None)
            if not trial.causes:
                cause = (
                    f"{parameter.name}={value:g} is an added constant; with 0, the port conforms"
                )
                is_modelled = any("added_constant" in each for each in identification.declarations)
                identification.causes = [*identification.causes[:is_modelled], cause]
                if not is_modelled:
                    identification.declarations = [f"{parameter.format_key('constants')}=0.0"]
                return


def _list_parameters(
    host: ImplementationProcess, declarations: Declarations
) -> list[list[Parameter]]:
    """The port's parameters or, if it publishes none, each plausible number of positional ones."""
    parameters = host.call_with_executor(read_parameters)
    known = {(each.name, each.is_constructor) for each in parameters}
    parameters += [
        p for p in declarations.list_parameters() if (p.name, p.is_constructor) not in known
    ]
    if any(not each.is_constructor for each in parameters):
        return [parameters]
    counts = range(_MAX_POSITIONAL_COUNT, 0, -1)
    return [[*(Parameter(str(index)) for index in range(count)), *parameters] for count in counts]


def _explain_uncallable_port(prober: Prober) -> str:
    attempt = "it returned no plan, value, loss or cost"
    if prober.first_failure:
        convention, reason = prober.first_failure
        attempt = f"with {describe_arguments(convention)}, {reason.rstrip('.')}"
    required = [each for each in prober.parameters if each.is_required]
    keys = ", ".join(each.format_key("arguments") for each in required) or "arguments.NAME"
    example = shlex.quote(
        f"{required[-1].format_key('constants') if required else 'constants.NAME'}=1"
    )
    return (
        f"cannot call {prober.host.format_port_signature()} in any way that was tried: {attempt}. "
        f"Use --declare to give {keys} a role, such as cost, a, b, eps, sweeps, anchor or none, or "
        f"a constant, as in --declare {example}. Bind any other object with functools.partial"
    )


def _complete_inference(
    prober: Prober, inference: Inference, cases: Sequence[Case]
) -> Identification:
    declarations = prober.declarations
    infer_domain(prober, inference)
    inference.convention = declarations.override_if_valid(inference.convention)
    identification = Identification(inference.convention, inference.causes, inference.notes)
    if inference.convention.signature.is_transport:
        inference.convention = declarations.override_convention(infer_iteration(prober, inference))
        if inference.evidence >= Evidence.NORMALIZED and not identification.causes:
            _assume_added_constant(prober, inference)
        iteration = inference.convention.iteration
        if inference.is_near and not (iteration.sweeps or iteration.tol or identification.causes):
            accuracy_inference.fit_tol(prober, inference, cases)
    accuracy_inference.infer_gradient(prober, inference)
    identification.convention = declarations.override_convention(inference.convention)
    identification.notes += _compare_names_with_roles(identification.convention)
    return identification


def _assume_added_constant(prober: Prober, inference: Inference) -> None:
    """Includes any constant for now, so that the other cases can show the port's other faults."""
    if constant := accuracy_inference.find_added_constant(prober, inference):
        deviations = replace(
            inference.convention.deviations,
            added_constant=constant.value,
            constant_form=constant.form,
            constant_updates=constant.updates,
            constant_targets=constant.targets,
        )
        assumed = replace(inference.convention, deviations=deviations)
        inference.convention = prober.declarations.override_convention(assumed)


def _withdraw_undeclared_constant(
    identification: Identification, declarations: Declarations
) -> None:
    deviations, key = identification.convention.deviations, "deviations.added_constant"
    if (constant := deviations.get_added_constant()) and declarations.get_value(key) is None:
        identification.causes.insert(0, constant.describe_deviation())
        identification.declarations.insert(0, f"{key}={constant.value:g}")
        remaining = Deviations(overwrites_inputs=deviations.overwrites_inputs)
        identification.convention = replace(identification.convention, deviations=remaining)


def _compare_names_with_roles(convention: Convention) -> Iterator[str]:
    own_names = roles.get_port_array_names(convention.signature)
    for name, role in convention.iterate_roles():
        if name in own_names and role in (*own_names, *roles.MATRIX_ROLES) and name != role:
            yield f'The parameter named {name} acts as "{role}". If it should not, that is a fault.'


def _verify_convention(
    host: ImplementationProcess,
    port: Port,
    identification: Identification,
    cases: Sequence[Case],
    progress: ProgressCallback | None,
) -> None:
    """Adds the causes of any failure on the core cases to `identification`."""
    convention = identification.convention
    selection, tests = CaseSelection("core", convention.op), list[TestResult]()
    tested_port = Port(port.source, convention.op, port.framework, convention=convention)
    tester = PortTester(tested_port, selection, PROBE_TIMEOUT, must_be_callable=False, host=host)
    for index, case in enumerate(cases):
        if progress:
            progress(index, len(cases), case.name)
        tests += tester.run_case(case, selection)
        if any(test.outcome is Outcome.CRASHED for test in tests):
            break  # each further timeout would take as long
    failures = [test for test in tests if test.outcome.is_failure]
    greatest = {test.causes[0] for test in failures if test.causes}
    for index, (cause, count) in enumerate(count_causes(test.causes for test in failures)):
        # A hypothesis can fit one case, in both dtypes, by chance.
        if not index or (cause in greatest and count > 2) or 2 * count >= len(failures):
            identification.causes.append(cause)
    explained = {name for test in failures if test.causes for name in test.failed_checks}
    if unexplained := [test for test in failures if not explained.issuperset(test.failed_checks)]:
        identification.causes.append(f"{unexplained[0].format_label()}: {unexplained[0].reason}")
    failed_dtypes = {test.dtype for test in failures}
    if len(failed_dtypes) == 1 and (
        passed_dtypes := {test.dtype for test in tests} - failed_dtypes
    ):
        identification.notes.append(f"It fails only in {failed_dtypes.pop()}.")
        identification.declarations.append(f"domain.dtype={passed_dtypes.pop()}")
