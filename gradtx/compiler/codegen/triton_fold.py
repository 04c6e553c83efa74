"""The Triton kernel that folds tiles' partial results. Each program does one `FoldJob`.

It folds in two levels: each lane adds up its share of the depth, and then the lanes of one result are added up.
"""

import textwrap

_LANES = 1024
_WIDTHS = (1, 32, _LANES)  # The results of a job. The other lanes lie along the depth.

_FOLD_BY_WIDTH = """\
j{w} = first + tl.arange(0, {w})
start{w} = partials + (j{w} // inner * depth * inner + j{w} % inner)
total{w} = tl.zeros([{d}, {w}], tl.float64)
largest{w} = tl.full([{d}, {w}], float("-inf"), tl.float64)
done{w} = depth * 0
while done{w} < depth:
    k{w} = done{w} + tl.arange(0, {d})
    mask{w} = (k{w} < depth)[:, None] & (j{w} < end)[None, :]
    value{w} = tl.load(start{w}[None, :] + (k{w} * inner)[:, None], mask=mask{w}, other=0.0)
    total{w} += tl.where(is_max & (value{w} == value{w}), 0.0, value{w})
    largest{w} = tl.where(mask{w} & (value{w} > largest{w}), value{w}, largest{w})
    done{w} += {d}
sums{w} = tl.sum(total{w}, 0)
tl.store(results + j{w}, tl.where(is_max, tl.max(largest{w}, 0) - sums{w}, sums{w}), mask=j{w} < end)
"""
_ONE, _SOME, _MANY = (textwrap.indent(_FOLD_BY_WIDTH.format(w=w, d=_LANES // w), " " * 8) for w in _WIDTHS)

# tl.max drops a NaN, so NaNs are summed beside it.
FOLD = f"""\
def kernel(args):
    job = args + 7 * tl.program_id(0).to(tl.int64)
    partials = tl.load(job).to(tl.pointer_type(tl.float64))
    results = tl.load(job + 1).to(tl.pointer_type(tl.float64))
    depth = tl.load(job + 2)
    inner = tl.load(job + 3)
    first = tl.load(job + 4)
    end = tl.load(job + 5)
    is_max = tl.load(job + 6) != 0
    if end - first <= {_WIDTHS[0]}:
{_ONE}    elif end - first <= {_WIDTHS[1]}:
{_SOME}    else:
{_MANY}"""


def fold_width(results: int, depth: int) -> int:
    """Deep results take a program each, and shallow ones fill the lanes side by side."""
    return _WIDTHS[0] if depth > (512 if results < 32 else 2048) else _WIDTHS[1] if depth > 16 else _WIDTHS[2]
