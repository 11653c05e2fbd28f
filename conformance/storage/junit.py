"""The results of a check as JUnit XML."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sinkspec.conformance.storage.check_results import CheckResults, Outcome, TestResult

_FAILURE_TAGS = {Outcome.FAIL: "failure", Outcome.CRASHED: "error"}
_COUNT_ATTRIBUTES = {"failures": "failure", "errors": "error", "skipped": "skipped"}
# XML cannot contain these, even as character references.
_FORBIDDEN_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _add_test_case(suite: Element, test: TestResult) -> None:
    attributes = {"classname": test.implementation, "name": test.format_label()}
    test_case = SubElement(suite, "testcase", attributes, time=str(test.seconds))
    if test.outcome is not Outcome.PASS:
        tag, message = _FAILURE_TAGS.get(test.outcome, "skipped"), f"{test.outcome}: {test.reason}"
        SubElement(test_case, tag, message=message).text = "\n".join(test.causes)


def format_junit_xml(results: CheckResults) -> str:
    root = Element("testsuites")
    for summary in results.implementations:
        suite = SubElement(root, "testsuite", name=summary.name)
        if summary.convention_description:
            value = " ".join(summary.convention_description)
            SubElement(SubElement(suite, "properties"), "property", name="convention", value=value)
        if summary.skip_reason is not None:
            test_case = SubElement(suite, "testcase", classname=summary.name, name="import")
            SubElement(test_case, "skipped", message=summary.skip_reason)
        for test in results.get_tests(summary.name):
            _add_test_case(suite, test)
        suite.set("tests", str(len(suite.findall("testcase"))))
        for attribute, tag in _COUNT_ATTRIBUTES.items():
            suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    return _FORBIDDEN_CHARACTERS.sub("\ufffd", tostring(root, "unicode")) + "\n"
