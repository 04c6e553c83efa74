"""Runs the rules that are not fused through torch, between the kernels, on a bucket of whole tensors at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import SHARED, Call, CallResult, External, GivenScalar, HasGradient, Node, Stored
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.planning.buckets import Bucket
from gradtx.compiler.planning.planner import Round, bodies
from gradtx.compiler.runtime.batching import Argument, Batcher, run_stacked
from gradtx.compiler.runtime.gates import Gates
from gradtx.compiler.runtime.operands import Operands
from gradtx.compiler.runtime.transfers import ByMember, Transfer
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.axes import DimAxes, Shape, full_dims, shape_of
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.memory import is_addressed, is_freed, materialized
from gradtx.tensors.sharding import local
from gradtx.tensors.waits import Waits
from gradtx.torch_internals import copy_each


class TorchCalls:
    def __init__(self, workspace: Workspace, operands: Operands, collectives: Collectives) -> None:
        self.workspace, self.plan, self._operands, self._collectives = workspace, workspace.plan, operands, collectives
        self.written: Sequence[Tensor] = ()  # During a step.
        self.gates, self._waits = Gates(workspace), Waits(workspace.device)
        self.batchers = {call: Batcher() for call in self.plan.conditions}
        self._results: dict[Node, list[CallResult]] = defaultdict(list)
        for node in self.plan.step.nodes():
            if isinstance(node, CallResult) and (node.is_opaque or node in workspace.node_set):
                self._results[node.args[0]].append(node)
        self._members = list(map(self.plan.step.members_of, range(len(self.plan.step.families))))
        self.transfers = {
            (call, bucket): Transfer(call, self._results[call], bucket, self._members[call.family][bucket.members[0]])
            for call in self.plan.conditions
            for bucket in self.plan.buckets
            if bucket.family == call.family and bucket.rank_group.hops
        }
        self._agreed = {
            each
            for call, conditions in self.plan.conditions.items()
            for each in conditions
            if call.is_periodic and not any(isinstance(node, HasGradient) for node in reachable([each]))
        }
        self._started: dict[tuple[Call, Bucket], tuple[list[int], Callable[[], dict[int, ByMember]]]] = {}
        self._opaque_results: dict[Node, ByMember] = defaultdict(dict)
        self._bound: dict[Bucket, list[Node]] = defaultdict(list)

    def entry(self, node: Node, member: int = 0) -> Tensor:
        return local(self.written[self._operands.spec(node, member).position])

    def intermediates(self, each: Round, family: int) -> list[Node]:
        targets = {target: None for kernel in each.kernels for body in bodies(kernel) for target, _ in body.stores}
        own = [node for node in targets if node.family == family and not isinstance(node, Stored)]
        return list(filter(self.workspace.is_tensor_sized, own))

    def allocate(self, nodes: list[Node], bucket: Bucket) -> None:
        for node in nodes:
            members = [member for member in bucket.members if self._is_needed(node, member)]
            block = torch.empty(len(members), self._size(node, bucket), dtype=node.dtype, device=self.workspace.device)
            self._bind(node, bucket, dict(zip(members, block, strict=True)))

    def why_not_captured(self, grads: Sequence[Tensor | None]) -> str | None:
        """Under a capture no gate is known, so every call runs."""
        for call in self.plan.conditions:
            is_needed = call.family == SHARED or call in self.plan.needed_when_absent
            runs = is_needed or any(grads[each.param.position] is not None for each in self._members[call.family])
            if runs and (reason := self._waits.why_not_captured(call, call.stage)):
                return reason
        return None

    def own_totals(self, call: Call) -> list[Tensor]:
        return [self.workspace.read(arg, 0) for arg in call.args[: len(call.operations)]]

    def take_totals(self, call: Call, joined: Sequence[Tensor]) -> None:
        for node in self._results[call]:
            self.workspace.scalars[node].copy_(joined[node.position])

    def start(self, call: Call, bucket: Bucket) -> None:
        """Decide which members run, and send their arguments on their way."""
        own = [each for each in self.plan.conditions[call] if each.family != SHARED]
        if any(self.gates.is_closed(each, 0) for each in self.plan.conditions[call] if each.family == SHARED):
            return
        # Ranks agree on these gates even if they disagree on a gradient, so all leave out the same collectives.
        agreed = [each for each in own if each in self._agreed]
        if agreed and all(any(self.gates.is_closed(each, member) for each in agreed) for member in bucket.members):
            return
        running = [
            member
            for member in bucket.members
            if self._is_needed(call, member) and not any(self.gates.is_closed(each, member) for each in own)
        ]
        arriving: Callable[[], dict[int, ByMember]] = dict
        if transfer := self.transfers.get((call, bucket)):
            parts = {at: {each: self._part(call.args[at], each) for each in running} for at in transfer.inputs}
            arriving = transfer.collect(self._collectives, parts, self.workspace.device)
        self._started[call, bucket] = running, arriving

    def finish(self, call: Call, bucket: Bucket) -> None:
        """Run the rule, and put its results where the kernels and later calls find them."""
        results: dict[CallResult, ByMember] = {node: {} for node in self._results[call]}
        if (call, bucket) in self._started:
            running, arriving = self._started.pop((call, bucket))
            if transfer := self.transfers.get((call, bucket)):
                results = self._compute_shared(call, transfer, running, arriving())
            else:
                results = self._compute(call, bucket, running, {})
        for node, tensors in results.items():
            if node.is_opaque:
                self._opaque_results[node] |= tensors
                self._bound[bucket].append(node)
            elif node.axes:
                bound = {member: tensor.contiguous() for member, tensor in tensors.items()}
                if left_out := [each for each in bucket.members if each not in bound and self._is_needed(call, each)]:
                    # Kernels load it, and then select the other side.
                    unused = torch.empty(self._size(node, bucket), dtype=node.dtype, device=self.workspace.device)
                    bound |= dict.fromkeys(left_out, unused)
                self._bind(node, bucket, bound)
            else:
                targets = [self.workspace.scalars[node][member] for member in tensors]
                copy_each(targets, [tensor.reshape(()) for tensor in tensors.values()])

    def write_opaque(self, bucket: Bucket) -> None:
        """Write the state entries that no kernel can."""
        writes = [
            (self.entry(target, member), self._opaque(value, member))
            for target, value in self.plan.opaque_stores
            if target.family == bucket.family
            for member in bucket.members
        ]
        changes = [(old, new) for old, new in writes if new is not None and new is not old]
        copy_each([old for old, _ in changes], [new for _, new in changes])

    def free(self, bucket: Bucket) -> None:
        for node in self._bound.pop(bucket, ()):
            if not node.is_opaque:
                self.workspace.unbind(node, bucket.members)
            for member in bucket.members if node.is_opaque else ():
                self._opaque_results[node].pop(member, None)

    def release(self) -> None:
        self.written = ()
        self._started.clear()
        for bucket in list(self._bound):
            self.free(bucket)

    def _compute_shared(
        self, call: Call, transfer: Transfer, running: list[int], wholes: dict[int, ByMember]
    ) -> dict[CallResult, ByMember]:
        device, is_running = self.workspace.device, set(running)
        try:
            own = self._compute(call, transfer.bucket, [each for each in transfer.owned if each in is_running], wholes)
        except Exception:
            transfer.hand_out(self._collectives, None, device)  # The others are waiting.
            raise
        wholes.clear()
        parts, failures = transfer.hand_out(self._collectives, own, device)
        if failures.is_cpu and failures.any():
            raise RuntimeError(f"{call.stage} raised an error on another rank.")
        return own | {node: {member: tensors[member] for member in running} for node, tensors in parts.items()}

    def _compute(
        self, call: Call, bucket: Bucket, members: list[int], wholes: dict[int, ByMember]
    ) -> dict[CallResult, ByMember]:
        shape, seen_shape = self._shapes(bucket)
        if not members or 0 in seen_shape:
            return {node: {} for node in self._results[call]}
        groups = {self.workspace.geometry[call.family].groups[member] for member in members}

        def argument(position: int, node: Node, dims: DimAxes | None) -> Argument:
            if node.family == SHARED or (isinstance(node, GivenScalar) and len(groups) == 1):
                return self._shaped(self._part(node, members[0]), dims, seen_shape)
            given = (wholes[position][each] if position in wholes else self._part(node, each) for each in members)
            return [self._shaped(each, dims, seen_shape) for each in given]

        arguments = [argument(at, *each) for at, each in enumerate(zip(call.args, call.inputs, strict=True))]
        assert call.function is not None
        function = partial(call.function, device=self.workspace.device)
        differing = [dims for each, dims in zip(arguments, call.inputs, strict=True) if not isinstance(each, Tensor)]
        are_matrices = len(shape) > 1 and {*differing, *call.outputs} == {full_dims(len(shape))}
        with self._waits.watching(call):
            if call.batch_dims and len(members) > 1 and differing and are_matrices:
                outputs = run_stacked(partial(function, shapes=(shape, (len(members), *seen_shape))), arguments)
            else:
                outputs = self.batchers[call].run(
                    partial(function, shapes=(shape, seen_shape)), arguments, len(members)
                )
        # A result may be a view of a parameter or of state, which is about to change. Offers are done with by then.
        changing = {
            tensor.untyped_storage()
            for each, node in zip(arguments, call.args, strict=True)
            if isinstance(node, External) or node.is_opaque
            for tensor in ([each] if isinstance(each, Tensor) else each)
        }

        def kept(node: CallResult, tensor: Tensor) -> Tensor:
            if not is_addressed(tensor := materialized(tensor)) or is_freed(tensor):
                raise ValueError(f"{call.stage} returned a tensor that has no dense memory of its own.")
            is_offer = node.is_opaque and node.entry is None
            return tensor.clone() if not is_offer and tensor.untyped_storage() in changing else tensor

        return {
            node: {member: kept(node, each) for member, each in zip(members, outputs[node.position], strict=True)}
            for node in self._results[call]
        }

    def _shapes(self, bucket: Bucket) -> tuple[Shape, Shape]:
        """A member's unsharded shape, and that of the slice that a rule sees."""
        if bucket.family == SHARED:
            return (self.plan.step.families[SHARED].sizes,) * 2
        param, sliced = self._members[bucket.family][bucket.members[0]].param, len(bucket.local_axes)
        return param.shape, param.local_shape[:sliced] + param.shape[sliced:]

    def _shaped(self, tensor: Tensor, dims: DimAxes | None, shape: Shape) -> Tensor:
        return tensor if dims is None else tensor.view(shape_of(dims, shape))

    def _part(self, node: Node, member: int) -> Tensor:
        """What this rank holds of an argument."""
        found = self._opaque(node, member) if node.is_opaque else self.workspace.read(node, member)
        assert found is not None
        return found

    def _opaque(self, node: Node, member: int) -> Tensor | None:
        """None for the result of a call that was left out."""
        member = 0 if node.family == SHARED else member
        if isinstance(node, CallResult):
            return self._opaque_results[node].get(member)
        if not node.applies(Op.WHERE):
            return self.entry(node, member)
        condition, new, old = node.args[0], *(self._opaque(arg, member) for arg in node.args[1:])
        if new is None or old is None or new is old:
            return old
        if (is_open := self.gates.is_open(condition, member)) is not None:
            return new if is_open else old
        return torch.where(self.workspace.read(condition, member).view(old.shape if condition.axes else ()), new, old)

    def _is_needed(self, node: Node, member: int) -> bool:
        return self.workspace.has_gradient(node.family, member) or node in self.plan.needed_when_absent

    def _size(self, node: Node, bucket: Bucket) -> int:
        return math.prod(self.workspace.extents[node.family][bucket.members[0]][axis] for axis in node.axes)

    def _bind(self, node: Node, bucket: Bucket, tensors: ByMember) -> None:
        self._bound[bucket].append(node)
        self.workspace.bind_some(node, tensors)
