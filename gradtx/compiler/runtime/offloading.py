"""Brings the gradients of offloaded families to the kernels on the host, and sends the new weights back."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import Gradient, Node, Parameter
from gradtx.compiler.runtime.backend import Launch, TileRun
from gradtx.compiler.runtime.operands import Operands
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.devices import HOST
from gradtx.tensors import staging
from gradtx.tensors.parameters import OnDevice, StepTensors
from gradtx.tensors.staging import Parcel, Piece


@dataclass(eq=False)
class Fetch:
    """The action that gets some members' gradients."""

    traffic: "Traffic"
    family: int
    members: list[int]
    may_borrow: bool = False  # Whether the gradients are done with before the next fetch, and so may stay in the pool.
    # For one large member with one launch, which the fetch then makes itself, for each piece as it arrives.
    launch: tuple[Launch, TileRun] | None = None

    def __call__(self) -> None:
        self.traffic.fetch(self)


class Traffic:
    def __init__(self, workspace: Workspace, operands: Operands) -> None:
        self._workspace, self._operands = workspace, operands
        self._gradients = {node.family: node for node in workspace.nodes if isinstance(node, Gradient)}
        self._weights = {node.family: node for node in workspace.nodes if isinstance(node, Parameter)}
        step = workspace.plan.step
        self._positions = {
            family: [member.param.position for member in step.members_of(family)] for family in step.offloaded
        }
        self._tensors: StepTensors | None = None
        self._parcels: dict[Fetch, list[Parcel]] = {}
        self._arriving: Iterator[list[Tensor]] = iter(())
        self._held: dict[Fetch, dict[int, Tensor]] = {}

    def start(self, tensors: StepTensors, fetches: list[Fetch]) -> None:
        """Start on the first download. `fetches` are in the order in which the step will make them."""
        self._tensors = tensors
        self._parcels = {each: self._parcels_of(each) for each in fetches}
        if fetches:
            self._arriving = self._on_device.pool.arriving([each for own in self._parcels.values() for each in own])

    def release(self) -> None:
        if self._parcels:  # After an error, a download may still be reading a gradient.
            self._on_device.pool.join()
        self._tensors, self._parcels, self._arriving, self._held = None, {}, iter(()), {}

    def fetch(self, fetch: Fetch) -> None:
        parcels, workspace = self._parcels[fetch], self._workspace
        if fetch.launch:
            self._launch_in_pieces(fetch, *fetch.launch)
            return
        if fetch.may_borrow and len(parcels) == 1:
            held = {piece.key: each for piece, each in zip(parcels[0], next(self._arriving), strict=True)}
        else:
            grads = {piece.key: piece.tensor for parcel in parcels for piece in parcel}
            # A staged family's fetch may follow a write, so its error must not say that nothing was changed.
            is_staged = fetch.family in workspace.plan.staged
            with nullcontext() if is_staged else staging.host_memory(sum(each.nbytes for each in grads.values())):
                held = {key: torch.empty(each.shape, dtype=each.dtype, device=HOST) for key, each in grads.items()}
            staging.assemble(parcels, self._arriving, held.__getitem__)
        self._held[fetch] = held
        for member, grad in held.items():
            workspace.redirect(self._gradients[fetch.family], member, grad)

    def finish(self, fetch: Fetch) -> None:
        """Once the members are written."""
        held = self._held.pop(fetch, {})
        if held and (node := self._gradients[fetch.family]) in self._workspace.tensors:
            self._workspace.unbind(node, held)
        if not (fetch.launch and self._parcels[fetch]):
            weights, positions = self._on_device.weights, self._written(fetch)
            self._upload(staging.whole_pieces((each, weights[each]) for each in positions))

    @property
    def _on_device(self) -> OnDevice:
        assert self._tensors is not None
        assert self._tensors.on_device is not None
        return self._tensors.on_device

    def _parcels_of(self, fetch: Fetch) -> list[Parcel]:
        members = fetch.members if fetch.family in self._gradients else ()
        grads = ((each, self._on_device.grads[self._positions[fetch.family][each]]) for each in members)
        pieces = staging.whole_pieces((each, grad) for each, grad in grads if grad is not None)
        return staging.parcels_of(pieces, fetch.launch[1].elements if fetch.launch else 1)

    def _launch_in_pieces(self, fetch: Fetch, launch: Launch, run: TileRun) -> None:
        if not self._parcels[fetch]:
            launch()
        for parcel, values in zip(self._parcels[fetch], self._arriving, strict=False):
            for (_, start, stop, member), grad in zip(parcel, values, strict=True):
                self._workspace.redirect(self._gradients[fetch.family], member, grad, start)
                launch(start // run.elements * run.tiles, math.ceil(stop / run.elements) * run.tiles)
                self._upload([Piece(self._on_device.weights[each], start, stop, each) for each in self._written(fetch)])

    def _written(self, fetch: Fetch) -> list[int]:
        """The positions of the parameters that this step writes."""
        node: Node | None = self._weights.get(fetch.family)
        members = [each for each in fetch.members if node and self._operands.is_written(node, each)]
        return [self._positions[fetch.family][each] for each in members]

    def _upload(self, pieces: list[Piece]) -> None:
        assert self._tensors is not None
        self._on_device.pool.upload(pieces, self._tensors.written.__getitem__)
