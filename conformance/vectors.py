"""Test vectors for ports in other languages, and saved failing inputs in the same format."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sinkspec import spec
from sinkspec.conformance.cases import Case, OperationCall, filter_cases
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.diagnosis import diagnose_failure
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution.port_function import BatchSupport
from sinkspec.conformance.execution.protocol import (
    Capabilities,
    ExecutionRequest,
    ExecutionResult,
    ImplementationHost,
)
from sinkspec.conformance.port_inputs import PortOptions, adapt_batch, select_port_cases
from sinkspec.conformance.runner import CheckRun
from sinkspec.conformance.selection import CaseSelection, Configuration, require_choice
from sinkspec.conformance.storage.check_results import (
    CheckName,
    CheckResults,
    DerivativeMode,
    TestResult,
)
from sinkspec.conformance.storage.files import StorageError
from sinkspec.conformance.storage.formats import read_json_object
from sinkspec.conformance.storage.known_failures import KnownFailures
from sinkspec.conformance.storage.vector_files import (
    ARRAY_FORMATS,
    MANIFEST_NAME,
    VECTORS_FORMAT,
    ArrayFormat,
    VectorEntry,
    VectorManifest,
    get_entry_directory,
    read_array,
    read_manifest,
    write_array,
)
from sinkspec.conformance.tester import ImplementationTester
from sinkspec.spec.operations import Arrays
from sinkspec.spec.signatures import SIGNATURES

_STORABLE_DTYPES = ("float32", "float64", "float16")


def export_vectors(
    directory: Path,
    selection: CaseSelection,
    options: PortOptions,
    batched: bool = False,
    array_format: ArrayFormat = "npy",
) -> int:
    """Writes the selected inputs with their expected outputs, and returns the entry count."""
    require_choice("format", array_format, ARRAY_FORMATS)
    options.validate_for(selection.op or "sinkhorn")
    batch_support, test_inputs = BatchSupport(single=not batched, batched=batched), []
    for case in select_port_cases(selection):
        if case.traits.layout or case.traits.context:  # a file can represent neither
            continue
        for dtype in selection.select_dtypes(case, _STORABLE_DTYPES):
            full_call = options.apply_options(case.build_call(dtype), selection.level)
            if call := adapt_batch(full_call, batch_support):
                test_inputs.append(TestInput(case.name, call))
    if not test_inputs:
        raise CannotRunError("no selected case can be written as a test vector")
    _write_vectors(directory, test_inputs, array_format)
    return len(test_inputs)


def save_failing_input(parent_directory: Path, case_name: str, call: OperationCall) -> Path:
    """Returns the directory, which is named by a checksum so that no other failure is replaced."""
    header = repr((case_name, call.dtype, call.options, call.traits)).encode()
    checksum = zlib.crc32(header + b"".join(array.tobytes() for array in call.arrays.values()))
    directory = parent_directory / f"{call.op}-{checksum:08x}"
    _write_vectors(directory, [TestInput(case_name, call)])
    return directory


def _collect_arrays(test_input: TestInput) -> Arrays:
    """The inputs and expected outputs, by file name."""
    call, expected = test_input.call, test_input.oracle.expected
    signature, output_name = call.signature, call.primary_output_name
    arrays = call.arrays | {f"expected_{k}": expected[k] for k in signature.differentiable_outputs}
    if test_input.has_derivatives:
        gradients = test_input.get_expected_derivative(DerivativeMode.REVERSE, [output_name])
        arrays[f"cotangent_{output_name}"] = test_input.directions.cotangents[output_name]
        arrays |= {f"expected_grad_{name}": gradients[name] for name in signature.required_names}
    return arrays


def _write_vectors(
    directory: Path, test_inputs: Sequence[TestInput], array_format: ArrayFormat = "npy"
) -> None:
    """Writes the manifest last, so that it never lists a missing file."""
    manifest_path, entries = directory / MANIFEST_NAME, []
    if manifest_path.exists():  # another program's manifest must not be replaced
        VECTORS_FORMAT.validate_header(read_json_object(manifest_path), manifest_path)
    for test_input in test_inputs:
        call, arrays = test_input.call, _collect_arrays(test_input)
        entry_directory = get_entry_directory(test_input.case_name, call.dtype)
        for name, array in arrays.items():
            write_array(directory / entry_directory / f"{name}.{array_format}", array)
        entries.append(
            VectorEntry(
                case=test_input.case_name,
                dtype=call.dtype,
                directory=entry_directory.as_posix(),
                op=call.op,
                options=dict(call.options),
                files=list(arrays),
                traits=call.traits,
            )
        )
    manifest = VectorManifest(spec_version=spec.VERSION, array_format=array_format, entries=entries)
    VECTORS_FORMAT.write_record(manifest_path, manifest)


def read_vectors(directory: Path) -> list[Case]:
    """Returns each entry as a case with one dtype."""
    manifest = read_manifest(directory)
    return [_read_case(directory, entry, manifest.array_format) for entry in manifest.entries]


def _read_case(directory: Path, entry: VectorEntry, array_format: ArrayFormat) -> Case:
    op, label = entry.case.split("/")
    entry_directory = directory / get_entry_directory(entry.case, entry.dtype)
    names = [x.name for x in SIGNATURES[op].arrays if x.role == "data" or x.name in entry.files]
    arrays = {name: read_array(entry_directory / f"{name}.{array_format}") for name in names}
    case = Case(
        op, label, "from a file", lambda _: arrays, entry.options, entry.traits, (entry.dtype,)
    )
    if validation_error := Oracle(case.build_call(entry.dtype)).validation_error:
        raise StorageError(f"{entry_directory} is corrupt: {validation_error}")
    return case


def check_saved_outputs(
    vectors_directory: Path,
    outputs_directory: Path,
    selection: CaseSelection,
    known_failures: KnownFailures | None = None,
    output_path: Path | None = None,
) -> CheckResults:
    """A selected case without outputs fails. Gradients are checked where there are some."""
    cases = [
        case
        for case in filter_cases(read_vectors(vectors_directory), selection.patterns)
        if selection.op in (None, case.op) and selection.select_dtypes(case, case.dtypes)
    ]
    if not outputs_directory.is_dir():
        raise CannotRunError(f"no such directory: {outputs_directory}")
    tester = _SavedOutputsTester(outputs_directory, read_manifest(vectors_directory).array_format)
    run = CheckRun([tester], selection, cases, known_failures)
    return run.collect_results(None, output_path)


class _SavedOutputs(ImplementationHost):
    """Reads the result of each request from the files in `case_directory`."""

    case_directory: Path

    def __init__(self, array_format: ArrayFormat) -> None:
        """`array_format` is the extension under which a missing file is reported."""
        self._array_format = array_format

    def get_capabilities(self) -> Capabilities:
        return Capabilities(("",), ("",), _STORABLE_DTYPES, (DerivativeMode.REVERSE,))

    def execute_request(self, request: ExecutionRequest) -> ExecutionResult:
        try:
            paths = self._get_paths(request)
            return ExecutionResult({k: read_array(p).astype(np.float64) for k, p in paths.items()})
        except StorageError as error:
            return ExecutionResult(violations={CheckName.UNREADABLE: str(error)})

    def _get_paths(self, request: ExecutionRequest) -> dict[str, Path]:
        signature = request.call.signature
        if request.derivative_mode != DerivativeMode.VALUES:
            return {name: self._find_path(f"grad_{name}") for name in signature.required_names}
        names = [*signature.differentiable_outputs, *["converged"] * signature.is_transport]
        paths = {name: self._find_path(name) for name in names}
        # If there is no file, reading the first output reports which file is missing.
        present = [name for name in names if paths[name].exists()]
        return {name: paths[name] for name in present or [request.call.primary_output_name]}

    def _find_path(self, name: str) -> Path:
        paths = {each: self.case_directory / f"{name}.{each}" for each in ARRAY_FORMATS}
        existing = [path for path in paths.values() if path.exists()]
        if len(existing) > 1:
            raise StorageError(f"both {existing[0]} and {existing[1].name} exist; remove one")
        return existing[0] if existing else paths[self._array_format]


class _SavedOutputsTester(ImplementationTester):
    is_strict = False
    host: _SavedOutputs

    def __init__(self, outputs_directory: Path, array_format: ArrayFormat) -> None:
        super().__init__(str(outputs_directory), _SavedOutputs(array_format), framework="files")
        self._outputs_directory = outputs_directory

    def run_case(self, case: Case, selection: CaseSelection) -> Iterator[TestResult]:
        call = case.build_call(case.dtypes[0])
        directory = self._outputs_directory / get_entry_directory(case.name, call.dtype)
        self.host.case_directory, derivative_modes = directory, [DerivativeMode.VALUES]
        if any(path for each in ARRAY_FORMATS for path in directory.glob(f"grad_*.{each}")):
            derivative_modes.append(DerivativeMode.REVERSE)
        configuration = Configuration(call.dtype, "", "", derivative_modes)
        yield from self.run_tests(TestInput(case.name, call), configuration)

    def select_differentiated_outputs(
        self, test_input: TestInput, values: ExecutionResult
    ) -> list[str]:
        return [test_input.call.primary_output_name]

    def find_causes(
        self, test_input: TestInput, request: ExecutionRequest, result: ExecutionResult
    ) -> list[str]:
        return diagnose_failure(test_input, request, result, None)
