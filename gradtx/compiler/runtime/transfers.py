"""Brings a bucket's arguments to the ranks that own its members, and their results back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import SHARED, Call, CallResult, Node
from gradtx.compiler.planning.buckets import Bucket
from gradtx.core.axes import DimAxes, axes_of
from gradtx.core.devices import HOST
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.packing import Piece, columns
from gradtx.tensors.parameters import Role, TrackedParam, can_stay_with_owner
from gradtx.tensors.sharding import Shards, Split

ByMember = dict[int, Tensor]


class Transfer:
    """For one call and one bucket. Members that do not run are sent too, so ranks that disagree on that cannot hang."""

    def __init__(self, call: Call, results: list[CallResult], bucket: Bucket, like: TrackedParam) -> None:
        self.bucket, self._like, self._mesh = bucket, like, bucket.rank_group.mesh
        self.owned = [
            each
            for each, owner in zip(bucket.members, bucket.owners, strict=True)
            if owner == bucket.rank_group.position
        ]
        inputs = {at: self._piece(arg, dims) for at, (arg, dims) in enumerate(zip(call.args, call.inputs, strict=True))}
        self.inputs = {at: piece for at, piece in inputs.items() if piece and piece.is_split}  # By position.
        outputs = {node: self._piece(node, call.outputs[node.position]) for node in results}
        self.outputs = {node: piece for node, piece in outputs.items() if piece}
        self._failure = Piece((), torch.bool, self._mesh)

    @property
    def collective_count(self) -> int:
        return len(self._mesh) * bool(self.inputs) + len(self.bucket.rank_group.hops)

    def collect(
        self, collectives: Collectives, parts: dict[int, ByMember], device: torch.device
    ) -> Callable[[], dict[int, ByMember]]:
        """Start to send this rank's `parts` of each input. The function gives the whole inputs of the owned members."""
        pieces = list(self.inputs.values())
        if not pieces:
            return dict
        rows = torch.zeros(
            len(self.bucket.members), sum(each.width for each in pieces), dtype=torch.uint8, device=device
        )
        for (position, piece), own in zip(self.inputs.items(), columns(rows, pieces), strict=True):
            for member, target in zip(self.bucket.members, piece.own_parts(own), strict=True):
                if member in parts[position]:
                    target.copy_(parts[position][member].reshape(target.shape))
        arrived = self.bucket.rank_group.collect(collectives, rows, self.bucket.owners)

        def wholes() -> dict[int, ByMember]:
            found = zip(self.inputs.items(), columns(arrived(), pieces), strict=True)
            return {
                at: dict(zip(self.owned, piece.assemble(own), strict=True)) if self.owned else {}
                for (at, piece), own in found
            }

        return wholes

    def hand_out(
        self, collectives: Collectives, wholes: dict[CallResult, ByMember] | None, device: torch.device
    ) -> tuple[dict[CallResult, ByMember], Tensor]:
        """This rank's parts of all members' results, and for each whether the rule raised on its owner."""
        pieces = [*self.outputs.values(), self._failure]
        shape = len(self.owned), *(size for size, _ in self._mesh.values()), sum(each.width for each in pieces)
        rows = torch.zeros(shape, dtype=torch.uint8, device=device)
        *targets, failures = columns(rows, pieces)
        if wholes is None:
            failures.fill_(1)
        for (node, piece), own in zip(self.outputs.items(), targets, strict=True):
            for member, row in zip(self.owned, own, strict=True):
                if wholes and member in wholes[node]:
                    piece.cut(wholes[node][member], row)
        *sources, failures = columns(self.bucket.rank_group.hand_out(collectives, rows, self.bucket.owners), pieces)
        parts = {
            node: {
                member: part.contiguous()
                for member, part in zip(self.bucket.members, piece.own_parts(own), strict=True)
            }
            for (node, piece), own in zip(self.outputs.items(), sources, strict=True)
        }
        return parts, self._failure.own_parts(failures)

    def _piece(self, node: Node, dims: DimAxes | None) -> Piece | None:
        """None for what stays where it is: a value that belongs to no parameter, or what its owner keeps."""
        like = self._like
        if node.family == SHARED or (dims is None and node.entry is None):
            return None
        if dims is None:
            assert node.entry is not None
            tensor, spec = like.operand(node.entry)
            if list(like.slots)[node.entry].role is Role.INPUT:  # Every rank has all of it.
                return None
            if like.owner is not None and can_stay_with_owner(spec, tensor.shape):
                return None
            shards = like.shards and like.shards.of_entry(spec.dims, tensor.shape)
            splits = _splits(shards, tensor.local_shape, range(len(tensor.shape)), ())
        else:
            splits = _splits(like.shards, like.param.local_shape, axes_of(dims), self.bucket.local_axes)
        return Piece(splits, node.dtype, self._mesh)


def _splits(
    shards: Shards | None, local_shape: Sequence[int], axes: Sequence[int], local_axes: Sequence[int]
) -> list[Split]:
    return [
        shards.split(axis)
        if shards and axis not in local_axes
        else Split((), (torch.arange(local_shape[axis], device=HOST),))
        for axis in axes
    ]
