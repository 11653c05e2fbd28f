"""The options that describe a user's port, for every command; see `conformance.port_flags`."""

from pathlib import Path
from typing import Annotated

import typer

ImplOption = Annotated[
    str | None,
    typer.Option("--impl", help="Your own function or class, as FILE.py:NAME or MODULE:NAME."),
]
FrameworkOption = Annotated[
    str | None, typer.Option("--framework", help="The framework of --impl.")
]
ConventionOption = Annotated[
    Path | None,
    typer.Option("--convention", help="How --impl is called; sinkspec identify writes this file."),
]
PortGradOption = Annotated[
    str | None,
    typer.Option("--grad", help="The port's gradient: exact, fixed_plan, objective or none."),
]
