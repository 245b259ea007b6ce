"""The `rankwatch` command."""

import os
import sys
from importlib import import_module

# PYTHONPATH is meant for the job, whose packages may be older than ours or for another Python.
_THEIRS = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry}
sys.path.sort(key=_THEIRS.__contains__)

import click  # noqa: E402 - after the path is put right

COMMANDS = {
    "run": "Run a training command, and watch it.",
    "serve": "Start the server: dashboard, API and alerts.",
    "agent": "Watch every job on this node, as a service.",
    "attach": "Diagnose a job that already hangs on this machine.",
    "explain": "Diagnose from logs, Flight Recorder dumps or a saved incident.",
    "status": "Show the jobs, and the verdict on each that is stalled.",
    "stacks": "Show the stacks of a job's ranks, merged.",
    "doctor": "Check this node before a long run.",
    "token": "Make, list and revoke tokens.",
    "demo": "Run a small job that hangs, and show the verdict.",
    "simulate": "Play a synthetic job against a server.",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"rankwatch.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="rankwatch", prog_name="rankwatch")
def commands() -> None:
    """A live hang monitor for distributed PyTorch training.

    Every option is also a variable: --stall-after is RANKWATCH_STALL_AFTER.
    """


def main() -> None:
    try:
        sys.exit(commands.main(prog_name="rankwatch", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        click.echo(f"rankwatch: {' '.join(error.format_message().split())}", err=True)
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
