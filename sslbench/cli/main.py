"""The ``sslbench`` command: finds the subcommand, and turns errors into exit statuses."""

from importlib import import_module
from typing import Any

import click

from sslbench.console import notice, printable
from sslbench.errors import Interrupted, RunError, UsageError, unknown_name

COMMANDS = (
    "demo", "train", "evaluate", "compare", "cluster", "sweep", "export", "inspect", "list", "data"
)  # fmt: skip


class _Commands(click.Group):
    """Each command is the ``command`` of the module that has its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise unknown_name("command", cmd_name, COMMANDS)
        command: click.Command = import_module(f"sslbench.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Interrupted as stop:
            notice(str(stop))
            ctx.exit(128 + stop.signal_number)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has had enough.
        except (UsageError, RunError, OSError) as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


@click.group(
    cls=_Commands, name="sslbench", context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="sslbench")
def main() -> None:
    """Train, evaluate and compare self-supervised image encoders."""
