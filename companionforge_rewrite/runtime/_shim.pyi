def input(context: int, index: int, /) -> tuple[tuple[int, ...], int, memoryview]:
    """An input's shape, ONNX dtype and memory."""

def output(context: int, index: int, shape: tuple[int, ...], /) -> memoryview | None:
    """Allocate an output. One that the node leaves unnamed has no memory."""
