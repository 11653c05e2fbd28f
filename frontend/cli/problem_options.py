"""The options that describe the user's own problem; see `conformance.user_data`."""

from pathlib import Path
from typing import Annotated

import typer

ShapeOption = Annotated[
    str | None,
    typer.Option(
        "--shape", help="Your problem's shape, like 3200x49x4, or one per array, with commas."
    ),
]
DataOption = Annotated[
    Path | None, typer.Option("--data", help="Your problem: a .npy, .npz or .safetensors file.")
]
ArrayOption = Annotated[
    list[str] | None,
    typer.Option("--array", help="ARGUMENT=NAME selects an array of --data; repeatable."),
]
EpsOption = Annotated[
    float | None, typer.Option("--eps", help="The regularisation of a transport problem.")
]
DataDtypeOption = Annotated[
    str | None,
    typer.Option("--dtype", help="float16, float32 or float64; by default, the data's."),
]
