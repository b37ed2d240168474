"""The templates. Whatever they are given is shown as text."""

import re
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from vlmtune.console import duration, size
from vlmtune.findings import printable

TEMPLATES = Path(__file__).parent / "templates"
LONGEST_TEXT = 1200
# Plain text to a browser, but a web framework may read them as template or formula marks.
_ACTIVE = re.compile(r"[${}`\\]")


def shortened(text: str, limit: int = LONGEST_TEXT) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {len(text) - limit:,} more characters … {text[-(limit // 2) :]}"


def _as_text(value: Any) -> Markup:
    if isinstance(value, Markup):
        return value
    return Markup(_ACTIVE.sub(lambda match: f"&#{ord(match.group())};", str(escape(printable(str(value))))))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "duration": duration,
        "size": size,
        "short": shortened,
        "thousands": "{:,}".format,
        "file_name": lambda path: Path(path).name,
    }
    return environment


@cache
def style() -> str:
    return (TEMPLATES / "report.css").read_text(encoding="utf-8")


def fragment(template: str, **values: Any) -> str:
    """HTML for any page that has `style()`."""
    return f'<div class="vt">{_environment().get_template(template).render(values)}</div>'


def document(title: str, body: str, reloads: bool = False) -> str:
    values = {"title": title, "body": Markup(body), "style": Markup(style()), "reloads": reloads}
    return _environment().get_template("document.html").render(values, now=datetime.now().astimezone())


def body_of(page: str) -> str:
    """The fragment that `document` was given."""
    return page.partition("<main>")[2].rpartition("</main>")[0]
