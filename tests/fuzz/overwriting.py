"""Writes programs that overwrite a storage with its own elements, through reshapes and at ranks up to 12."""

import math

import torch
from fuzz.writing import LENGTHS, Writer, overlaps, shares


class Overwriter(Writer):
    MOST_ELEMENTS, MOST_AXES = 40_000, 12
    KINDS = ("view_", "make_", "remake_", "remake_", "shuffle_", "shuffle_", "shuffle_", "shuffle_")

    def begin(self):
        self.exact, self.grad, self.dtype = True, False, self.pick([torch.float32, torch.float64, torch.int32])
        sizes = [self.pick([*LENGTHS, 1, 2, 4, 4, 6, 6]) for _ in range(self.between(1, 4))]
        if self.random.random() < 0.2:
            sizes = [self.pick([1, 2, 2, 2, 3]) for _ in range(self.between(6, 12))]
        if self.random.random() < 0.2:  # XLA splits a large kernel between threads, or hands it to a library
            sizes[self.random.randrange(len(sizes))] = 1 + 5000 // math.prod(LENGTHS.get(n, n) for n in sizes)
        made_there = f"torch.arange({' * '.join(map(str, sizes))}, device=device).to({self.dtype})"
        self.add(f"@ = {self.new(sizes) if self.random.random() < 0.85 else made_there}")
        self.extend(1, ["remake_"])

    def remake_shape(self, t, x, d):
        """A storage of its own, whose value is a reshape of another."""
        sizes, rest = [], x.numel()
        while (factors := [n for n in (1, 2, 3, 4, 6) if rest % n == 0]) and self.random.random() < 0.7:
            sizes.append(self.pick(factors))
            rest //= sizes[-1]
        sizes.insert(self.between(0, len(sizes)), -1)
        reshaped = self.pick([f"reshape({sizes})", f"reshape({sizes})", "squeeze()", f"unsqueeze({d or 0})"])
        return f"@ = {t}.{reshaped}{self.pick(['.clone()', '.clone()', ' + 1'])}"

    def make_sum_of_products(self, t, x, d):
        if d is not None:
            narrow = f"{t}.narrow({self.random.randrange(x.dim())}, 0, 1)"
            return f"@ = ({t}.clamp(-9, 9) * {narrow}.clamp(-9, 9)).sum({d}, dtype={x.dtype})"

    def order(self, t, d):
        return f"order({t}.shape[{d}], {self.between(0, 3)})"

    def moved(self, t, x, d):
        """A new tensor of the shape of `x`, made of other elements of its storage."""
        axis = self.random.randrange(x.dim())
        twins = [e for e in range(x.dim()) if e != axis and x.shape[e] == x.shape[axis]]
        aliases = [u for u in self.tensors() if shares(x, y := self.names[u]) and y.numel() >= x.numel()]
        return self.pick(
            [
                f"{t}.flip({axis})",
                f"{t}.roll({self.between(-2, 2)}, {axis})",
                f"{t}.transpose({axis}, {self.pick(twins or [axis])}).clone()",
                f"{t}.index_select({axis}, {self.order(t, axis)})",
                f"({t} - {t}.narrow({axis}, 0, 1))",
                f"torch.cat({t}.tensor_split([1], {axis})[::-1], {axis})",
                f"{self.pick(aliases)}.flatten()[-{t}.numel():].view({t}.shape).to({x.dtype}, copy=True)",
            ]
        )

    def shuffle_slices(self, t, x, d):
        if d is not None and not overlaps(x):
            counts = [f"{t}.shape[{d}] // 2", 1, 1, 2, *self.counts()]
            at, n, then = f"{t}[{':, ' * d}", self.pick(counts), self.pick([".clone()", ".clone()", " * 2"])
            head, tail, write = f"{at}:{t}.shape[{d}] - {n}]", f"{at}{n}:]", self.pick(["=", "=", "=", "+="])
            axis = self.random.randrange(x.dim())
            return self.pick(
                [
                    f"{tail} {write} {head}{then}",
                    f"{head} {write} {tail}{then}",
                    f"{head} {write} {head}.flip({axis})",
                    f"{tail} {write} {tail}.roll(1, {axis})",
                    f"{at}::2] {write} {at}::2].flip({axis})",
                    f"{at}0] {write} {at}-1]{then}",
                    f"{at}0] {write} {at}0].transpose(0, -1).reshape({at}0].shape){then}",
                    f"@ = {t}.slice_scatter({head}, {d}, {n})",
                ]
            )

    shuffle_slices_again = shuffle_slices_once_more = shuffle_slices

    def shuffle_whole(self, t, x, d):
        if d is not None and not overlaps(x):
            source = self.moved(t, x, d)
            return self.pick(
                [
                    f"{t}.copy_({source})",
                    f"{t}.sub_({source})",
                    f"torch.add({source}, 1, out={t})",
                    f"torch.cat([part.clone() for part in {t}.tensor_split([1], {d})[::-1]], {d}, out={t})",
                ]
            )

    def shuffle_by_index(self, t, x, d):
        if d is not None and x.numel() and not overlaps(x):
            source, order = self.pick([f"{t}.clone()", self.moved(t, x, d)]), self.order(t, d)
            spread = f"{order}.view([-1] + [1] * {x.dim() - d - 1}).expand({t}.shape)"
            found, at = f"{t}.flatten()[:1].long() % {t}.shape[{d}]", f"{t}[{':, ' * d}"
            return self.pick(
                [
                    f"{at}{order}] = {source}",
                    f"{at}{order}[:1]] = {source}.narrow({d}, 0, 1)",
                    f"{at}{found}] = {source}.narrow({d}, 0, 1)",
                    f"{t}.index_put_(({self.order(t, 0)} // 2,), {source}, accumulate=True)",
                    f"{t}.index_{self.pick(['copy', 'add'])}_({d}, {order}, {source})",
                    f"{t}.scatter{self.pick(['', '_add'])}_({d}, {spread}, {source})",
                    f"{t}.add_(torch.zeros_like({t}).index_add_({d}, {order}, {t}))",
                    f"{t}.put_(order({t}.numel(), 1), {source})",
                ]
            )

    def shuffle_by_mask(self, t, x, d):
        if d is not None and not overlaps(x):
            mask = self.mask(t, x, d)
            scattered = f"{t}.masked_scatter_({t} > 0, {self.moved(t, x, d)})"
            return self.pick([f"{t}[{mask}] = {t}[{mask}].flip(-1)", scattered])
