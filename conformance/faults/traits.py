"""Describes one op of a traced program in words. A fault's trigger is a few of these words.

- The primitive's name, with `window` for every kind of pool and `scatter` for every kind of scatter.
- `in:NAME` for each loop, branch or `shard_map` around it, and `backward` in a gradient's backward pass.
- `split`: the partitioner may split a dimension that the op works along. `uneven`: a split may be uneven.
- For pads, pools and convolutions: `negative`, `interior` (or dilated), `irregular` (either), `padded`, `strided`,
  `overlapping`, `grouped`, `dot-like` (a convolution that the partitioner takes for a contraction).
- `concatenated` for a negative pad that goes straight into a concatenation, `in-jnp-pad` for an op of `jnp.pad`.
- For slices: `strided`, `one-strided` (a stride that keeps one element).
- For contractions: `batched`, `several-summed` (dimensions).
- `narrow-index` for indices that are not int32. `keys` for an op that gives typed random keys.
- For collectives: `index-groups`, and `axes-reordered` where its axes are not in the mesh's order.
- `sparse` for a primitive of `jax.experimental.sparse` whose result's type forgets an axis that an operand varies over.
- `diverging` for a collective in a branch or loop that not all of its devices may enter.
- `lost-varying` for a branch or loop whose condition varies over an axis, and whose result's type does not.
- Of the mesh: `several-axes`, `three-axes`, `size-1-axis`.
- Of the whole program: `has:PRIMITIVE`, `under:grad`, and `mode:explicit` or `mode:mixed`.
- `returned` for a callback whose result the program returns as it is.
- Only in a diagnosis: `clamped` for a slice that starts out of range, and `residual` in a `shard_map` whose replicas
  disagree on a value that jax saves for the backward pass.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec, divides, ways

from ..jaxpr.dataflow import is_read_by, is_returned
from ..jaxpr.manual import is_fully_manual
from ..jaxpr.reading import Place, collective_axes, is_backward, is_call, is_key, name_of, opened, varying_axes, walk
from ..jaxpr.unsharding import COLLECTIVES
from .known import Traits
from .matching import ANYTHING

Layouts = Mapping[int, Spec | None]  # By the id of a value.
# The words that hold, and the dimensions of the first operand that the op works along (None: any).
Described = tuple[set[str], list[int] | None]


def words_that_hold(**words: Any) -> set[str]:
    """Return the names of the keywords whose values are true, with hyphens for underscores."""
    return {word.replace("_", "-") for word, holds in words.items() if holds}


def _sliding(dims: Sequence[int], window: Any, strides: Any, padding: Any, gaps: Any) -> Described:
    negative, interior = any(edge < 0 for edges in padding for edge in edges), any(gap > 1 for gap in gaps)
    words = words_that_hold(
        negative=negative,
        interior=interior,
        irregular=negative or interior,
        padded=any(edge > 0 for edges in padding for edge in edges),
        strided=any(stride > 1 for stride in strides),
        overlapping=any(size > stride for size, stride in zip(window, strides)),
    )
    settings = zip(dims, window, strides, padding, gaps)
    return words, [dim for dim, size, stride, edges, gap in settings if any(edges) or max(size, stride, gap) > 1]


def _is_dot_dim(size: int, window: int, stride: int, edges: Sequence[int], gap: int, dilation: int) -> bool:
    """Whether this spatial dimension of a convolution could be a dimension of a contraction."""
    is_kept = window == stride == gap == 1
    is_summed = window == size and gap == 1
    is_batch = window == size == gap == stride + 1
    return (is_kept or is_summed or is_batch) and dilation == 1 and not any(edges)


def _describe(equation: Any) -> Described:
    name, params = name_of(equation), equation.params
    shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    if name == "pad":
        widths, ones = params["padding_config"], [1] * len(shapes[0])
        return _sliding(range(len(widths)), ones, ones, [w[:2] for w in widths], [w[2] + 1 for w in widths])
    if "window_dimensions" in params:
        window = params["window_dimensions"]
        gaps = params.get("base_dilation") or [1] * len(window)
        words, dims = _sliding(range(len(window)), window, params["window_strides"], params["padding"], gaps)
        return {"window", *words}, dims
    if name == "conv_general_dilated":
        input_dims, kernel_dims, _ = params["dimension_numbers"]
        sizes, window = [shapes[0][dim] for dim in input_dims[2:]], [shapes[1][dim] for dim in kernel_dims[2:]]
        settings = window, params["window_strides"], params["padding"], params["lhs_dilation"]
        words, _ = _sliding(window, *settings)
        dot_like = all(map(_is_dot_dim, sizes, *settings, params["rhs_dilation"]))
        groups = params["feature_group_count"] * params["batch_group_count"]
        return words | words_that_hold(grouped=groups > 1, dot_like=dot_like), None
    if name == "slice":
        cuts = list(zip(params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shapes[0])))
        single = any(stride > 1 and limit - start <= stride for start, limit, stride in cuts)
        words = words_that_hold(strided=any(stride > 1 for _, _, stride in cuts), one_strided=single)
        return words, [dim for dim, cut in enumerate(cuts) if cut != (0, shapes[0][dim], 1)]
    if name == "dot_general":
        (summed, _), (batch, _) = params["dimension_numbers"]
        return words_that_hold(batched=batch, several_summed=len(summed) > 1), None
    if name.startswith(("gather", "scatter", "dynamic_")):
        index_types = {
            str(variable.aval.dtype) for variable in equation.invars[1:] if "int" in str(variable.aval.dtype)
        }
        return words_that_hold(scatter=name.startswith("scatter"), narrow_index=index_types - {"int32"}), None
    if name == "rev":
        return set(), list(params["dimensions"])
    return words_that_hold(index_groups=params.get("axis_index_groups")), None


def _condition_varies_over(equation: Any) -> frozenset[str]:
    if name_of(equation) == "cond":
        return varying_axes(equation.invars[0])
    if name_of(equation) == "while":
        return varying_axes(opened(equation.params["cond_jaxpr"]).outvars[0])
    return frozenset()


def diverging_guard(place: Place) -> Any:
    """The branch or loop around a collective whose condition may differ among the collective's devices, if any."""
    if name_of(place[-1]) not in COLLECTIVES:
        return None
    axes = set(collective_axes(place[-1]))
    return next((outer for outer in place[:-1] if _condition_varies_over(outer) & axes), None)


def loses_varying(equation: Any) -> bool:
    return any(_condition_varies_over(equation) - varying_axes(result) for result in equation.outvars)


def _is_sparse_and_forgets(equation: Any) -> bool:
    if not name_of(equation).startswith(("bcoo_", "bcsr_", "coo_", "csr_", "spsolve", "todense")):
        return False
    varying = frozenset().union(*map(varying_axes, equation.invars))
    return any(varying - varying_axes(result) for result in equation.outvars)


def _reorders_axes(equation: Any, mesh: MeshSpec) -> bool:
    if name_of(equation) not in COLLECTIVES:
        return False
    axes = list(collective_axes(equation))
    return axes != [name for name in mesh.names if name in axes]


class Describer:
    """Describes the ops of one jaxpr. Each op also gets the traits of the whole program, which include `more`."""

    def __init__(self, jaxpr: Any, mesh: MeshSpec, axis_kinds: Sequence[str] = (), more: Iterable[str] = ()):
        self.jaxpr, self.mesh, self.places = jaxpr, mesh, list(walk(jaxpr))
        wide_axes = sum(size > 1 for size in mesh.shape)
        self._whole = {ANYTHING, *more, *(f"has:{name_of(place[-1])}" for place in self.places)}
        self._whole |= words_that_hold(
            several_axes=wide_axes > 1, three_axes=wide_axes > 2, size_1_axis=1 in mesh.shape
        )
        if any(map(is_backward, self.places)):
            self._whole.add("under:grad")
        if "Explicit" in axis_kinds:
            self._whole.add("mode:mixed" if "Auto" in axis_kinds else "mode:explicit")

    def operations(self, layouts: Layouts | None = None) -> list[Traits]:
        """Return the traits of each op in `places`, and last those of the whole program, in case it has no op."""
        return [*(self.traits_of(place, layouts) for place in self.places), frozenset(self._whole)]

    def traits_of(self, place: Place, layouts: Layouts | None = None) -> Traits:
        """Return the traits of one op. A value that has no spec in `layouts` may be sharded in any way."""
        equation, mesh = place[-1], self.mesh
        words, dims = _describe(equation)
        arrays = [each for each in (*equation.invars, *equation.outvars) if getattr(each.aval, "shape", ())]
        laid_out = [(variable.aval.shape, (layouts or {}).get(id(variable))) for variable in arrays]

        def may_be_split(spec: Spec | None) -> bool:
            if spec is None:
                return mesh.size > 1 and dims != []
            return any(ways(mesh, entry) > 1 for dim, entry in enumerate(spec) if dims is None or dim in dims)

        is_partitioned = not any(is_fully_manual(outer) for outer in place[:-1])
        words |= words_that_hold(
            split=is_partitioned and any(may_be_split(spec) for _, spec in laid_out),
            uneven=any(spec is None or not divides(mesh, shape, spec) for shape, spec in laid_out),
            backward=is_backward(place),
            diverging=diverging_guard(place),
            lost_varying=loses_varying(equation),
            sparse=_is_sparse_and_forgets(equation),
            axes_reordered=_reorders_axes(equation, mesh),
            keys=any(is_key(result.aval) for result in equation.outvars),
            returned=name_of(equation).endswith("_callback") and is_returned(self.jaxpr, place),
            concatenated="negative" in words and is_read_by(self.jaxpr, place, "concatenate"),
            in_jnp_pad=any(outer.params.get("name") == "_pad" for outer in place[:-1]),
        )
        inside = (f"in:{name_of(outer)}" for outer in place[:-1] if not is_call(outer))
        return frozenset({name_of(equation), *words, *inside, *self._whole})
