"""Self-contained HTML pages. Every value is escaped, and a page may load nothing."""

import base64
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from autoseg import __version__
from autoseg.evaluation.tables import number
from autoseg.files import write_text

TEMPLATES = Path(__file__).with_name("templates")


def data_uri(picture: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def write_page(path: Path, template: str | Path, **context: object) -> None:
    """Render a file of templates/, or one given by its absolute path, that extends base.html.

    The context needs a `title`. Templates have the filters `number` and `data_uri`.
    """
    source = TEMPLATES / template
    pages = Environment(
        loader=FileSystemLoader([source.parent, TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(number=number, data_uri=data_uri)
    write_text(path, pages.get_template(source.name).render(version=__version__, **context))
