"""Writes a result as JUnit XML."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from backtrail.api.evals import EvalResult
from backtrail.errors import BacktrailError

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(result: EvalResult, file: Path) -> None:
    name = _xml(result.suite)
    totals = {"name": name, "tests": str(len(result.cases)), "failures": str(result.failed), "errors": "0"}
    totals["time"] = f"{sum(case.seconds for case in result.cases):.3f}"
    root = Element("testsuites", totals)
    suite = SubElement(
        root, "testsuite", totals, skipped=str(result.skipped), timestamp=f"{result.at:%Y-%m-%dT%H:%M:%S}"
    )
    for case in result.cases:
        test = SubElement(suite, "testcase", classname=name, name=_xml(case.name), time=f"{case.seconds:.3f}")
        if case.skipped:
            SubElement(test, "skipped", message=_xml(case.why[0]))
        elif case.failed:
            SubElement(test, "failure", message=_xml(case.why[0])).text = _xml("\n".join(case.why))
        if case.notes:
            SubElement(test, "system-out").text = _xml("\n".join(case.notes))
    indent(root)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise BacktrailError(f"Cannot write {file}: {error.strerror}. Name another with --junit.") from error


def _xml(text: str) -> str:
    return _NOT_XML.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
