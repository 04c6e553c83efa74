"""Checks one parameter's state in a checkpoint against what the chain keeps for it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy as is_uninitialized

from gradtx.core.axes import full_dims
from gradtx.core.codecs import NOISE_COUNT, extra_name
from gradtx.core.entries import EntrySpec
from gradtx.core.migration import was_narrowed_by_shape
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.tree import as_real
from gradtx.tensors.sharding import is_dtensor, local
from gradtx_adapters.optim import from_torch
from gradtx_adapters.optim.converting import SCALE, Converter
from gradtx_adapters.optim.entries import EntryMaker, as_entry, fitted, kept_by, keys_of
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.refusing import check_entry, misfit, refusal
from gradtx_adapters.optim.swapping import TRAIN_WEIGHTS
from gradtx_adapters.optim.validating import Checkpoint

if TYPE_CHECKING:
    from gradtx_adapters.optim.loaded import LoadReport

_ASK = "Pass convert_dtypes=True to load_state_dict to convert it"


class SavedEntry(NamedTuple):
    """A checkpoint's tensor that has passed its checks."""

    tensor: Tensor
    spec: EntrySpec
    name: str
    param: Tensor
    strides: tuple[int, ...]  # Those of the initial entry, so that a resumed run rounds as an unbroken one.

    def copy(self) -> Tensor:
        source, param = self.tensor.detach(), self.param
        if not is_dtensor(source) and not is_dtensor(param):
            fresh = torch.empty_strided(source.shape, self.strides, dtype=self.spec.dtype, device=param.device)
            return fresh.copy_(source)
        return fitted(source, self.spec, self.name, param, param.device).clone(memory_format=torch.contiguous_format)


class StateReader:
    def __init__(
        self, resolved: ResolvedChain, maker: EntryMaker, name: str, route: Route, param: Tensor, checkpoint: Checkpoint
    ) -> None:
        if is_uninitialized(param):
            raise refusal(f"the parameter {name!r} has no shape yet. Load the model first")
        self.resolved, self.name, self.route, self.param = resolved, name, route, param
        self.kept = maker.kept(name, route, param)
        self._needless = maker.needless_keys(name, route, param)
        self._converter, self._checkpoint = Converter(self.kept, name, param), checkpoint

    def own(self, saved: dict[str, Any], mode: str, converts: bool) -> dict[str, SavedEntry]:
        saved = self._upgraded(self._with_todays_keys(saved))
        saved = {key: entry for key, entry in saved.items() if key not in self._needless}
        saved = self._converter.widened(saved, self._checkpoint.widened, self._checkpoint.is_distributed)
        saved = {key: as_entry(entry, self.kept[key]) if key in self.kept else entry for key, entry in saved.items()}
        saved = self._converter.in_these_dtypes(saved) if converts else self._converter.for_these_shards(saved)
        wanted = {key: (own.shape, own.spec) for key, own in self.kept.items()}
        if mode == "eval" and self.param.numel() and (TRAIN_WEIGHTS in saved or self._swapping_stages()):
            wanted[TRAIN_WEIGHTS] = self._train_weights(saved)
        for key, entry in saved.items():
            if isinstance(entry, Tensor) and key in wanted and entry.dtype != wanted[key][1].dtype:
                advice = f". {_ASK}" * (not converts and wanted[key][1].is_elementwise)
                raise refusal(f"{key} of {self.name!r} is {entry.dtype} in it, but {wanted[key][1].dtype} here{advice}")
        missing = [key for key, (_, spec) in wanted.items() if key not in saved and not spec.is_optional]
        extra = [key for key in saved if key not in wanted]
        if missing:
            raise misfit(f"the state of {self.name!r} lacks {missing}" + f", and has {extra} instead" * bool(extra))
        if extra:
            why = " (a run in 16 bits keeps more for its rounding)" * (self.param.dtype.itemsize > 2)
            raise misfit(f"the state of {self.name!r} has {extra}, which this optimizer has no place for{why}")
        return {key: self._checked(key, entry, *wanted[key]) for key, entry in saved.items()}

    def what_fits(
        self, saved: dict[str, Any], sources: dict[PlacedStage, str], mode: str, report: "LoadReport"
    ) -> dict[str, SavedEntry]:
        """`sources` has each stage's saved name. A stage in which a shape differs starts afresh as a whole."""
        left, loaded = dict(saved), {}
        if mode == "eval" and (TRAIN_WEIGHTS in saved or (saved and sources.keys() & self._swapping_stages())):
            shape, spec = self._train_weights(saved)
            if not isinstance(weights := saved[TRAIN_WEIGHTS], Tensor) or weights.shape == shape:
                loaded[TRAIN_WEIGHTS] = self._checked(TRAIN_WEIGHTS, left.pop(TRAIN_WEIGHTS), shape, spec)
        swapped = {key: entry.tensor for key, entry in loaded.items()}
        # The last stage to use a name owns it.
        for placed in (each for each in reversed(self.resolved.stages_on(self.route)) if each in sources):
            found = self._keys_in(left, placed, sources[placed])
            if entries := self._of_stage(placed, {name: left[key] for name, key in found.items()}, swapped):
                loaded |= entries
                left = {key: entry for key, entry in left.items() if key not in found.values()}
        report.dropped.extend(f"{self.name}: {key}" for key in left)
        return {key: loaded[key] for key in (*self.kept, TRAIN_WEIGHTS) if key in loaded}

    def _keys_in(self, saved: dict[str, Any], placed: PlacedStage, source: str) -> dict[str, str]:
        """The saved key of each entry that the stage may have had, in these dtypes or in others."""
        names = list(kept_by(placed, self.kept)[0])
        if names:
            names += [each.entry for each in placed.stage.remainders]
        names += [extra_name(name, SCALE) for name in names]
        return {name: key for name in names for key in (name, f"{source}.{name}") if key in saved}

    def _of_stage(self, placed: PlacedStage, saved: dict[str, Any], swapped: dict[str, Any]) -> dict[str, SavedEntry]:
        kept = {own.name: own for own in self.kept.values() if own.placed is placed}
        saved = {name: as_entry(entry, kept[name]) if name in kept else entry for name, entry in saved.items()}
        for name, entry in saved.items():
            own = kept.get(name)
            shape = own.shape if own else self.param.shape
            if not isinstance(entry, Tensor):
                check_entry(entry, f"{name} of {self.name!r}", shape, self.param.device)
            if entry.shape != shape and not (own.spec.belongs_to_codec if own else name.endswith(SCALE)):
                return {}
        converter = Converter(kept, self.name, self.param)
        were_widened = [key.rpartition(".")[2] for key in self._checkpoint.widened]
        saved = converter.widened(saved, were_widened, self._checkpoint.is_distributed)
        is_as_here = {name: entry.dtype for name, entry in saved.items()} == {n: e.spec.dtype for n, e in kept.items()}
        saved = converter.for_these_shards(saved) if is_as_here else converter.in_these_dtypes(saved | swapped)
        keys, entries = kept_by(placed, self.kept)[0], {}
        for name, entry in ((name, entry) for name, entry in saved.items() if name in kept):
            if entry.is_floating_point() != kept[name].spec.dtype.is_floating_point or entry.is_complex():
                raise refusal(f"{name} of {self.name!r} is {entry.dtype} in it, but {kept[name].spec.dtype} here")
            entries[keys[name]] = self._checked(keys[name], entry, kept[name].shape, kept[name].spec)
        return entries

    def _swapping_stages(self) -> list[PlacedStage]:
        return [placed for placed in self.resolved.stages_on(self.route) if placed.stage.eval_weights]

    def _train_weights(self, saved: dict[str, Any]) -> tuple[torch.Size, EntrySpec]:
        if TRAIN_WEIGHTS not in saved:
            raise refusal(
                f"it was saved after eval(), but lacks the training weights ({TRAIN_WEIGHTS}). "
                "Call eval() before loading too"
            )
        return self.param.shape, EntrySpec(self.param.dtype, full_dims(self.param.ndim))

    def torchs(
        self, saved: dict[str, Any], group: Group, converts: bool, strict: bool, report: "LoadReport"
    ) -> dict[str, SavedEntry]:
        """torch's entries go to the stages that continue its rule. The other stages start fresh."""
        saved = {name: entry for name, entry in saved.items() if entry is not None}  # As SGD's buffer may be.
        stages, loaded = self.resolved.stages_on(self.route), dict[str, SavedEntry]()
        specs = {placed: kept_by(placed, self.kept)[1].specs for placed in stages}
        names = {each: {name for name, spec in own.items() if not spec.belongs_to_codec} for each, own in specs.items()}
        for placed in from_torch.heirs(group, stages, names) if saved else ():
            # A flag that tells whether a buffer has started is set, since torch makes none before.
            flags = {name: torch.tensor(True) for name in names[placed] if specs[placed][name].dtype == torch.bool}
            if names[placed] <= saved.keys() | flags.keys():
                given = flags | {name: saved[name] for name in names[placed] - flags.keys()}
                if entries := self._from_torch(placed, given, converts, strict):
                    loaded, saved = loaded | entries, {name: each for name, each in saved.items() if name not in given}
        if strict and saved:
            raise misfit(f"the state of {self.name!r} has {sorted(saved)}, and no stage of this chain keeps just those")
        report.dropped.extend(f"{self.name}: {key}" for key in saved)
        return {key: loaded[key] for key in self.kept if key in loaded}

    def _from_torch(
        self, placed: PlacedStage, saved: dict[str, Any], converts: bool, strict: bool
    ) -> dict[str, SavedEntry]:
        keys, coding = kept_by(placed, self.kept)
        if coding.in_blocks and not converts:
            raise refusal(f"the state of {self.name!r} is torch's, and would be rounded to 8 bits. {_ASK}")
        entries = {}
        for name, given in saved.items():
            own = self.kept[keys[name]]
            entry = as_real(entry) if isinstance(entry := as_entry(given, own), Tensor) else entry
            if not strict and isinstance(entry, Tensor) and entry.shape != own.shape:
                return {}
            entries[name] = self._checked(keys[name], entry, own.shape, own.spec).tensor
        stored = self._converter.encoded(placed, entries)
        return {key: self.saved_entry(key, entry) for key, entry in stored.items()}

    def _with_todays_keys(self, saved: dict[str, Any]) -> dict[str, Any]:
        """An optional stage that was not there could not take an entry's name from an earlier stage."""
        required = {key: own for key, own in self.kept.items() if not own.spec.is_optional}
        renamed = dict(zip(keys_of([own[:2] for own in required.values()]), required, strict=True))
        if saved.keys() - {TRAIN_WEIGHTS} != renamed.keys():
            return saved
        return {renamed.get(key, key): entry for key, entry in saved.items()}

    def _upgraded(self, saved: dict[str, Any]) -> dict[str, Any]:
        real = as_real(self.param.detach())
        widened = {
            key: entry.to(own.spec.dtype)
            for key, own in self.kept.items()
            if isinstance(entry := saved.get(key), Tensor)
            and was_narrowed_by_shape(own.placed.stage, own.spec, entry, real)
        }
        if not widened:
            return saved
        # A stage that is left with nothing to round has lost its count, which can pass that name to another stage.
        counting = {own.placed for own in self.kept.values() if own.name == NOISE_COUNT}
        counting |= {self.kept[key].placed for key in widened}
        counts = [(placed, NOISE_COUNT) for placed in self.resolved.stages_on(self.route) if placed in counting]
        todays = {own[:2]: key for key, own in self.kept.items()}
        renamed = {key: todays.get(count) for key, count in zip(keys_of(counts), counts, strict=True)}
        return {new: entry for key, entry in (saved | widened).items() if (new := renamed.get(key, key))}

    def _checked(self, key: str, entry: Any, shape: torch.Size, spec: EntrySpec) -> SavedEntry:
        check_entry(entry, f"{key} of {self.name!r}", shape, self.param.device)
        return self.saved_entry(key, entry, spec)

    def saved_entry(self, key: str, entry: Tensor, spec: EntrySpec | None = None) -> SavedEntry:
        strides = (
            self.kept[key].strides if key in self.kept else torch.empty_like(local(self.param), device="meta").stride()
        )
        return SavedEntry(entry, spec or self.kept[key].spec, self.name, self.param, strides)
