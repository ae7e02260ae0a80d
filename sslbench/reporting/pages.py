"""HTML pages that are one offline file. A page's template extends ``base.html``."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from sslbench.runtime.log import printable


def render_page(template: str, package: str = __name__, /, **context: Any) -> str:
    """Fill a template from the ``templates`` folder of ``package``. Every value is escaped."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__name__)]),
        autoescape=True,
        finalize=_spell_out_controls,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(context) + "\n"


def _spell_out_controls(value: Any) -> Any:
    # Not isinstance: a macro's output is a subclass of str, and is finished already.
    return printable(value) if type(value) is str and not value.isprintable() else value
