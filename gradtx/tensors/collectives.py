"""A step's collectives. They also find out, at no further cost, whether ranks agree on which gradients are None."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.devices import moved, read_later
from gradtx.core.numerics import wide_dtype
from gradtx.tensors.parameters import ParameterSet, TrackedParam


class Disagreement(ValueError):
    def __init__(self, consequence: str) -> None:
        super().__init__(
            "The ranks disagree on which gradients are None. Ranks that share a parameter must all have its gradient, "
            f"or all lack it: give the missing ones zeros. {consequence}"
        )


class Collectives:
    """The first collective of each group in a step carries 8 more bytes, its rider.

    That is a digest of the shared parameters that have no gradient, or 0 if there are none. If the riders' sum is not
    this rank's own times the number of ranks, the difference is an alarm. It is added to the riders of other groups.
    """

    def __init__(self, replica_group: dist.ProcessGroup | None = None) -> None:
        self.replica_group = replica_group  # If the user has named it.
        self._replica_groups: list[dist.ProcessGroup] = []
        self._parameters: ParameterSet | None = None
        self._shared_members: dict[dist.ProcessGroup, list[TrackedParam]] = {}
        self._absent: set[int] | None = None
        self._asked: set[dist.ProcessGroup] = set()
        self._alarm: Tensor | None = None
        self._late_alarm: Callable[[], Tensor] | None = None
        self._routes: dict[tuple[dist.ProcessGroup, torch.device], torch.device] = {}
        self._zeros: dict[torch.device, Tensor] = {}

    def hold_replicas(self, groups: list[dist.ProcessGroup]) -> None:
        """Take note that the ranks of these groups hold the same plain tensors."""
        self._replica_groups, self._shared_members = groups, {}

    @property
    def were_used(self) -> bool:
        return bool(self._routes)

    def start_step(self, parameters: ParameterSet, grads: Sequence[Tensor | None] | None) -> None:
        """Without `grads`, collectives carry nothing more."""
        is_distributed = dist.is_available() and dist.is_initialized()
        absent = {at for at, grad in enumerate(grads) if grad is None} if grads is not None and is_distributed else None
        if parameters is not self._parameters:
            self._parameters, self._shared_members = parameters, {}
        self._absent, self._asked, self._alarm = absent, set(), None

    def check_before_writing(self) -> None:
        """An alarm on a device is read a step later, since reading it now would wait."""
        if self._alarm is not None and self._alarm.is_cpu and self._alarm:
            raise Disagreement("Nothing was changed.")

    def end_step(self) -> None:
        alarm, self._alarm, self._absent = self._alarm, None, None
        if alarm is not None:
            self._late_alarm = read_later(alarm)

    def last_step_disagreed(self) -> bool:
        alarm, self._late_alarm = self._late_alarm, None
        return alarm is not None and bool(alarm())

    def all_reduce(self, group: dist.ProcessGroup, *vectors: Tensor) -> Tensor:
        """The sum over ranks of the vectors, end to end."""
        device = vectors[0].device
        rider, digest = self._rider(group, device)
        packed = torch.cat(vectors if rider is None else (*vectors, rider))
        if (route := self._route(group, device)) == device:
            dist.all_reduce(packed, group=group)
        else:
            dist.all_reduce(sent := moved(packed, route), group=group)
            packed.copy_(sent)
        if rider is not None:
            packed, sums = packed.split_with_sizes((len(packed) - len(rider), len(rider)))
            self._listen(group, digest, sums)
        return packed

    def reduce_in_place(self, group: dist.ProcessGroup, vector: Tensor, combination: str) -> None:
        """The "mean" or the "max" over ranks, for a vector too long to copy for a rider."""
        sent = moved(vector, self._route(group, vector.device))
        dist.all_reduce(sent, dist.ReduceOp.MAX if combination == "max" else dist.ReduceOp.SUM, group)
        vector.copy_(sent if combination == "max" else sent.div_(dist.get_world_size(group)))

    def sums_and_maxima(self, group: dist.ProcessGroup, sums: Tensor, maxima: Tensor) -> tuple[Tensor, Tensor]:
        """Both in one collective: each rank's maxima are summed into slots of their own."""
        if not maxima.numel():
            return self.all_reduce(group, sums), maxima
        slots = maxima.new_full((dist.get_world_size(group), len(maxima)), -0.0)  # Adding it changes no sign.
        slots[dist.get_rank(group)] = maxima
        packed = self.all_reduce(group, sums, slots.flatten())
        return packed[: len(sums)], packed[len(sums) :].view_as(slots).amax(0)

    def all_reduce_totals(self, group: dist.ProcessGroup, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        """Combine the parts of totals with ranks that hold other parameters."""
        stacked = torch.stack(values)
        sums, maxima = self.sums_and_maxima(group, stacked, stacked)
        return [(sums if operation == "sum" else maxima)[position] for position, operation in enumerate(operations)]

    def all_gather(self, group: dist.ProcessGroup, data: Tensor) -> Tensor:
        """A row of bytes from each rank. Their number must be a multiple of 8."""
        (rider, digest), length = self._rider(group, data.device), len(data)
        sent = (data if rider is None else torch.cat([data, rider.view(torch.uint8)])).to(
            self._route(group, data.device)
        )
        rows = sent.new_empty(dist.get_world_size(group), len(sent))
        dist.all_gather(list(rows), sent, group=group)
        rows = rows.to(data.device)
        if rider is not None:
            self._listen(group, digest, rows[:, length:].view(rider.dtype).sum(0))
        return rows[:, :length]

    def all_to_all(
        self, group: dist.ProcessGroup, data: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        """Start to send so many bytes to each rank, in multiples of 8. The function waits for those that arrive."""
        device, (rider, digest) = data.device, self._rider(group, data.device)
        if rider is not None:
            data = torch.cat([part for chunk in data.split(sent) for part in (chunk, rider.view(torch.uint8))])
        more, outgoing = 0 if rider is None else 8, data.to(self._route(group, device))
        in_sizes, out_sizes = ([size + more for size in each] for each in (received, sent))
        incoming = outgoing.new_empty(sum(in_sizes))
        work: Any = dist.all_to_all_single(incoming, outgoing, in_sizes, out_sizes, group, async_op=True)

        def arrived() -> Tensor:
            work.wait()
            if rider is None:
                return incoming.to(device)
            parts = incoming.to(device).split([each for size in received for each in (size, more)])
            self._listen(group, digest, torch.stack(parts[1::2]).view(rider.dtype).sum(0))
            return torch.cat(parts[::2])

        return arrived

    def _route(self, group: dist.ProcessGroup, device: torch.device) -> torch.device:
        if (group, device) not in self._routes:
            self._routes[group, device] = _reachable(group, device)
        return self._routes[group, device]

    def _rider(self, group: dist.ProcessGroup, device: torch.device) -> tuple[Tensor | None, int]:
        """The rider, if this collective carries one, and its digest."""
        if self._absent is None or group in self._asked:
            return None, 0
        self._asked.add(group)
        shared = self._shared_with(group) if self._absent else ()
        absent = [index for index, member in enumerate(shared) if member.param.position in self._absent]
        # Digests must add up exactly: 32 bits do in float64 over any number of ranks, and 10 in float32 over 16,384.
        bits = 32 if wide_dtype(device) == wide_dtype(self._route(group, device)) == torch.float64 else 10
        hashed = int.from_bytes(hashlib.blake2b(repr(absent).encode(), digest_size=4).digest())
        digest = 1 + hashed % 2**bits if absent else 0
        if device not in self._zeros:
            dtype = wide_dtype(device)
            self._zeros[device] = torch.zeros(8 // dtype.itemsize, dtype=dtype, device=device)
        rider = self._zeros[device] if self._alarm is None else self._zeros[device] + moved(self._alarm, device)
        return rider + digest if digest else rider, digest

    def _listen(self, group: dist.ProcessGroup, digest: int, sums: Tensor) -> None:
        alarm = (sums[:1] - digest * dist.get_world_size(group)).abs() if digest else sums[:1]
        # Another may have come while this one was on its way.
        self._alarm = alarm if self._alarm is None else torch.maximum(moved(self._alarm, alarm.device), alarm)

    def _shared_with(self, group: dist.ProcessGroup) -> list[TrackedParam]:
        assert self._parameters is not None
        if group not in self._shared_members:
            members, ranks = self._parameters.members, set(dist.get_process_group_ranks(group))
            meshes = {member.shards.mesh for member in members if member.shards}
            covering = {mesh for mesh in meshes if ranks <= set(mesh.mesh.flatten().tolist())}
            self._shared_members[group] = [
                each
                for each in members
                if (
                    each.shards.mesh in covering
                    if each.shards
                    else group in (*self._replica_groups, self.replica_group)
                )
            ]
        return self._shared_members[group]


def _reachable(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where a tensor must be for a collective. NCCL takes none from the host, where FSDP2 offloads its shards."""
    kinds = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    return device if device.type in kinds else torch.device(kinds[0])
