"""A jitted function with its arguments."""

from functools import partial
from typing import Any


class BoundProgram(partial[Any]):
    """A `partial` of a jitted function, which can also be traced or compiled without a call."""

    def compute_shapes(self) -> Any:
        program: Any = self.func
        return program.eval_shape(*self.args, **self.keywords)

    def compile(self) -> None:
        """Compile it for later calls with the same types. An array may be given by its shape."""
        program: Any = self.func
        program.lower(*self.args, **self.keywords).compile()
