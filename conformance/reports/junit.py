"""Writes a run as JUnit XML, for CI systems."""

import re
from xml.etree import ElementTree

import msgspec

from ..faults.results import RunResults, family_of

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _text(value: object) -> str:
    return _NOT_XML.sub("\ufffd", str(value))


def junit_xml(run: RunResults, strict: bool) -> str:
    """Return a run as JUnit XML. A known fault becomes a skip with its reason, as an xfail does in pytest."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="shardcheck")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in msgspec.to_builtins(run.environment).items():
        ElementTree.SubElement(properties, "property", name=name, value=_text(value))
    for result in run.results:
        names = {"classname": _text(family_of(result.id)), "name": _text(result.id)}
        case = ElementTree.SubElement(suite, "testcase", names, time=str(result.seconds))
        tag, message = {
            "unexpected": ("failure" if result.status == "fail" else "error", result.message),
            "known": ("skipped", f"known fault: {result.reason}"),
            "pitfall": ("skipped", f"known pitfall: {result.reason}"),
            "fixed": ("failure" if strict else "system-out", f"fixed, but expected to fail: {result.reason}"),
            "skip": ("skipped", result.message),
            "pass": ("", ""),
        }[result.standing]
        if tag:
            attributes = {} if tag == "system-out" else {"message": _text(message), "type": result.status}
            ElementTree.SubElement(case, tag, attributes).text = _text(f"{message}\n{result.command}".strip())
    if not run.complete:
        case = ElementTree.SubElement(suite, "testcase", classname="shardcheck", name="the whole run")
        ElementTree.SubElement(case, "error", message="the run was cut short")
    for attribute, path in (
        ("tests", "testcase"),
        ("failures", "*/failure"),
        ("errors", "*/error"),
        ("skipped", "*/skipped"),
    ):
        suite.set(attribute, str(len(suite.findall(path))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"
