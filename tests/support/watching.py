"""Lists the calls of some of torch's operations."""

from torch.utils._python_dispatch import TorchDispatchMode

MATMULS = ("mm", "bmm", "addmm", "baddbmm")


class Calls(TorchDispatchMode):
    def __init__(self, *names, of=0):
        super().__init__()
        self.names, self.position, self.shapes = names, of, []  # Of that argument of each call.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in self.names:
            self.shapes.append(tuple(args[self.position].shape))
        return func(*args, **kwargs or {})


def shapes_of_calls(function, *names):
    with Calls(*names) as calls:
        function()
    return calls.shapes
