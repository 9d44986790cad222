"""Builds the HTML report: one file that loads nothing. Its data are JSON, which the script only ever shows as text."""

import base64
import hashlib
import importlib.resources
import json

from .page_data import page_data
from .review import Review

_SCRIPTS = (
    *("page_parts.js", "page_filters.js", "page_picture.js", "page_detail.js"),
    *("page_lists.js", "page_matrix.js", "page_search.js", "page.js"),
)


def _read(name: str) -> str:
    return (importlib.resources.files(__package__) / name).read_text(encoding="utf-8")


def html_page(review: Review) -> str:
    """Return the page. Its content security policy allows only the script with this digest to run."""
    script = "\n".join(map(_read, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    data = json.dumps(page_data(review), separators=(",", ":")).replace("<", "\\u003c")
    return _read("page.html").format(style=_read("page.css"), digest=digest, data=data, script=script)
