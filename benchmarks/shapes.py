"""The shapes of real models' parameters."""

Shapes = list[tuple[int, ...]]


def gpt2_small(width: int = 768, vocabulary: int = 50257, positions: int = 1024) -> Shapes:
    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    norm: Shapes = [(width,), (width,)]
    attention = linear(width, 3 * width) + linear(width, width)
    mlp = linear(width, 4 * width) + linear(4 * width, width)
    return [(vocabulary, width), (positions, width), *(norm + attention + norm + mlp) * 12, *norm]


def gpt2_hidden(width: int = 768) -> Shapes:
    return [shape for shape in gpt2_small(width)[2:] if len(shape) == 2]


def resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, size: int) -> Shapes:
        """With its batch norm."""
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3) + convolution(width, 4 * width, 1)
            shapes += convolution(inputs, 4 * width, 1) if block == 0 else []
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def lora(rank: int) -> Shapes:
    """Both factors for every linear layer of Llama-2 7B."""
    layers = [(4096, 4096)] * 4 + [(4096, 11008)] * 2 + [(11008, 4096)]
    return [shape for inputs, outputs in layers * 32 for shape in ((rank, inputs), (outputs, rank))]
