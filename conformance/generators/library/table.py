"""What the rules by parameter name cannot know: some functions' arguments, their other forms, and what is not tried.

An entry is a call's arguments, or a whole expression in which `@` is the function. sample.py has the operands.
"""

from ...compat.snippets import FOREIGN_CHOLESKY


def _each(groups: dict[str, str]) -> dict[str, str]:
    """`module: a b` stands for `module.a` and `module.b`."""
    pairs = ((*names.split(": "), value) for names, value in groups.items())
    return {f"{module}.{name}": value for module, names, value in pairs for name in names.split()}


def _options(arguments: str, keyword: str, values: str) -> dict[str, str]:
    return {value: f"{arguments}, {keyword}={value!r}" for value in values.split()}


_ROWS = "lax.ScatterDimensionNumbers((1,), (0,), (0,))"
_GATHER = "u_int[:, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 6)"
_CONV = "cube, cube2[..., :3], (1,)"
_SOLVE = "lambda matvec, b: b / u"
_ROOT = "lambda r: r * r - x, y, lambda g, r: jnp.sqrt(x), lambda g, b: b / g(jnp.ones_like(b))"


def _kernel(body: str, operands: str = "x", options: str = "") -> str:
    """The body writes `out`, from the blocks `a` and `b`."""
    blocks = "a, b" if "," in operands else "a"
    return f"pallas.pallas_call(lambda {blocks}, out: {body}, like({operands}), interpret=True{options})({operands})"


def _stores(value: str, options: str = "") -> str:
    return _kernel(f"put(out, {value})", options=options)


_ROW_BLOCKS = ", grid=(3,), in_specs=[rows], out_specs=rows"

# Definitions, by a word that shows that a call needs them.
SETUPS = {
    "bcoo(": "bcoo = lambda a, **layout: sparse.BCOO.fromdense(a, nse=6 if layout else a.size, **layout)\n",
    "bcsr(": "bcsr = lambda a: sparse.BCSR.fromdense(a, nse=a.size)\n",
    "like(x": "like = lambda *arrays: jax.eval_shape(lambda: sum(arrays))\n",
    "put(out": "def put(ref, value):\n    ref[...] = value\n",
    "=rows": "rows = pallas.BlockSpec(block_shape=(2, 6), index_map=lambda n: (n, 0))\n",
    "foreign_cholesky": FOREIGN_CHOLESKY,
}

ARGUMENTS = _each(
    {
        "numpy: apply_along_axis": "jnp.cumsum, 0, x",
        "numpy: apply_over_axes": "jnp.sum, x, (0,)",
        "numpy: arange": "t + @(6.0)",
        "numpy: bincount": "u_int, v, length=6",
        "numpy: cumulative_prod cumulative_sum": "x, axis=1",
        "numpy.linalg: outer": "u, v",
        "lax: real imag": "x_complex",
        "lax: after_all": "(@(lax.create_token()), x)[1]",
        "lax: create_token": "(@(), x)[1]",
        "lax: dot_general_ext": "x, y, (((1,), (0,)), ((), ())), lhs_block_scaling=lax.BlockScaling(w[:, :2])",
        "lax: nd_loop": "(2, 2), lambda row, column, a: a * y + row, x * y",
        "nn: get_scaled_dot_general_config": "x * @('mxfp8').block_size",
        "random: key_dtype": "x * (key.dtype == @())",
        "scipy.special: iv jn kn yn": "2, x",
        "scipy.special: zeta": "1 + x, y",
        "pallas: run_scoped": _kernel("@(lambda spare: put(out, a[...]), pallas.ANY((6,), 'float32'))"),
        "pallas: with_scoped": _kernel("@(pallas.ANY((6,), 'float32'))(lambda spare: put(out, a[...]))()"),
        "numpy: astype": "x, 'complex64'",  # XLA may skip a rounding to a narrower float, in one run and not the other.
        "numpy: broadcast_shapes": "jnp.broadcast_to(u, @(u.shape, (2, 1)))",
        "numpy: can_cast issubdtype": "x * @(x.dtype, 'float32')",
        "numpy: isdtype": "x * @(x.dtype, 'real floating')",
        "numpy: promote_types result_type": "x_int.astype(@(x_int.dtype, 'float32'))",
        "numpy: choose": "x_int, [x, y], mode='clip'",
        "numpy: clip": "x, y / 2, 0.7",
        "numpy: compress": "u < 0.5, x, axis=0, size=4",
        "numpy: cross": "x[:, :3], y[:, :3]",
        "numpy: digitize": "x, jnp.sort(u)",
        "numpy: dsplit": "cube, 2",
        "numpy: einsum": "'ij,jk->ik', x, y",
        "numpy: einsum_path": "jnp.einsum('ij,jk,kl', x, y, w, optimize=@('ij,jk,kl', x, y, w)[0])",
        "numpy: empty": "jnp.zeros_like(@((6,))) + u",
        "numpy: empty_like": "jnp.zeros_like(@(x))",
        "numpy: extract": "mask, x, size=4",
        "numpy: frombuffer": "u + @(bytes(24), 'float32')",
        "numpy: fromstring": "u + @('1 2 3 4 5 6', sep=' ')",
        "numpy: fromfunction": "lambda a, b: a * t + b, (6, 6)",
        "numpy: frompyfunc": "@(jnp.hypot, 2, 1).accumulate(x)",
        "numpy: gradient": "x",
        "numpy: histogram2d": "u, v",
        "numpy: histogramdd": "x[:, :2], 3",
        "numpy: indices": "(6, 6)",
        "numpy: insert": "x, 1, u, axis=0",
        "numpy: interp": "x, jnp.sort(u), v",
        "numpy: ix_": "u_int, v_int",
        "numpy: ldexp": "x, y_int",
        "numpy: kaiser": "6, t",
        "numpy: mask_indices": "x[@(6, jnp.triu, size=21)]",
        "numpy: meshgrid": "u, v",
        "numpy: permute_dims": "x, (1, 0)",
        "numpy: piecewise": "x, [x < 0.5], [jnp.sin, 1.0]",
        "numpy: poly": "u",
        "numpy: put_along_axis": "x, y_int, w, 1, inplace=False",
        "numpy: put": "x, u_int, v, inplace=False",
        "numpy: ravel_multi_index": "(u_int, v_int), (6, 6), mode='clip'",
        "numpy: reshape": "x, (4, 9)",
        "numpy: roots": "u, strip_zeros=False",
        "numpy: select": "[mask, x < 0.5], [x, y]",
        "numpy: take_along_axis": "x, y_int, axis=1",
        "numpy: union1d intersect1d setdiff1d setxor1d": "u_int, v_int, size=4",
        "numpy: unpackbits": "x_int.astype('uint8')",
        "numpy: unravel_index": "x_int, (2, 3)",
        "numpy: vectorize": "@(jnp.dot, signature='(n),(n)->()')(x, y)",
        "numpy: where": "mask, x, y",
        "numpy.linalg: cross": "x[:, :3], y[:, :3]",
        "numpy.linalg: tensorinv": "spd, ind=1",
        "numpy.linalg: tensorsolve": "spd, u",
        "lax: approx_max_k approx_min_k": "x, 2",
        "lax: associative_scan": "jnp.add, x",
        "lax: batch_matmul": "cube, cube2",
        "lax: block_slice": "x, (2, 3), (t_int % 3, 1)",
        "lax: block_update": "x, y[:2, :3], (t_int % 3, 1)",
        "lax: broadcast": "x, (2,)",
        "lax: broadcast_in_dim": "x, (6, 2, 6), (0, 2)",
        "lax: broadcast_shapes": "jnp.broadcast_to(u, @(u.shape, (2, 1)))",
        "lax: broadcast_to_rank": "x, 3",
        "lax: composite": "@(jnp.sin, 'my.sin')(x)",
        "lax: cond": "flag, jnp.sin, jnp.cos, x",
        "lax: conv conv_general_dilated conv_transpose": f"{_CONV}, 'SAME'",
        "lax: conv_with_general_padding": f"{_CONV}, [(1, 2)], (2,), (1,)",
        "lax: conv_general_dilated_local": "cube, cube2, (1,), 'VALID', (1,)",
        "lax: conv_general_dilated_patches": "cube, (3,), (1,), 'SAME'",
        "lax: conv_dimension_numbers": (
            f"lax.conv_general_dilated({_CONV}, 'SAME', dimension_numbers=@((6,) * 3, (6,) * 3, None))"
        ),
        "lax: conv_general_permutations": "cube.transpose(@(('NHC', 'HIO', 'NHC'))[0])",
        "lax: conv_general_shape_tuple conv_transpose_shape_tuple": (
            "t * np.array(@(cube.shape, (6, 6, 3), (1,), 'SAME', ('NCH', 'OIH', 'NCH')))"
        ),
        "lax: conv_shape_tuple": "t * np.array(@(cube.shape, (6, 6, 3), (1,), 'SAME'))",
        "lax: padtype_to_pads": "jnp.pad(u, @((6,), (3,), (1,), 'SAME'))",
        "lax: reduce_window_shape_tuple": "t * np.array(@(u.shape, (3,), (1,), [(0, 0)]))",
        "lax: custom_linear_solve": f"lambda a: u * a, v, {_SOLVE}, {_SOLVE}",
        "lax: custom_root": _ROOT,
        "lax: dtype": "x_int.astype(@(x))",
        "lax: dce_sink": "(@(x), x)",
        "lax: dynamic_index_in_dim": "x, t_int",
        "lax: dynamic_slice_in_dim": "x, t_int % 4, 2",
        "lax: dynamic_slice": "x, (t_int % 4, 1), (2, 3)",
        "lax: dynamic_update_index_in_dim": "x, u, t_int, 0",
        "lax: dynamic_update_slice": "x, y[:2, :3], (t_int % 4, 1)",
        "lax: dynamic_update_slice_in_dim": "x, y[:2], t_int % 4, 0",
        "lax: empty": "jnp.zeros_like(@((6,), 'float32')) + u",
        "lax: fft": "x, 'rfft', (6,)",
        "lax: fori_loop": "0, 3, lambda n, a: a * y + n, x * y",
        "lax: gather": f"x, {_GATHER}",
        "lax: index_take": "x, (u_int,), (0,)",
        "lax: integer_pow": "x, 3",
        "lax: map": "lambda a: a * u, x",
        "lax: pad": "x, t, [(1, 2, 0), (0, 1, 1)]",
        "lax: platform_dependent": "x, cpu=jnp.sin, default=jnp.cos",
        "lax: polygamma": "1.0 * y_int, x",
        "lax: polynomial": "x, [t, 2.0, 3.0]",
        "lax: ragged_dot": "x, cube, u_int % 2",
        "lax: ragged_dot_general": (
            "x, cube, u_int % 2, lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))"
        ),
        "lax: random_gamma_grad": "x, y",
        "lax: reduce": "x, 1.0, jnp.hypot, (1,)",
        "lax: reduce_precision": "x, 5, 4",
        "lax: reduce_window": "x, -np.inf, lax.max, (2, 3), (1, 2), 'SAME'",
        "lax: rng_bit_generator": "@(u_int[:4].astype('uint32'), (6,))[1].shape[0] * u",
        "lax: rng_uniform": "@(t, t + 1, (6,)) >= t",
        "lax: scan": "lambda a, row: (a * row, a + row), u * x[0], x",
        "lax: scatter scatter_add scatter_max scatter_min scatter_sub": f"x, jnp.argsort(u)[:, None], y, {_ROWS}",
        "lax: scatter_mul": f"x, jnp.argsort(u)[:, None], y, {_ROWS}, unique_indices=True",
        "lax: scatter_apply": f"x, jnp.argsort(u)[:, None], jnp.sin, {_ROWS}, update_shape=(6, 6)",
        "lax: select_n": "x_int % 3, x, y, w",
        "lax: shape_as_value": "t * @(x.shape)",
        "lax: slice": "x, (1, 0), (5, 6), (2, 1)",
        "lax: split": "x, (3, 3)",
        "lax: squeeze": "x[:, None], (1,)",
        "lax: switch": "t_int, [jnp.sin, jnp.cos, jnp.negative], x",
        "lax: tile": "x, (1, 2)",
        "lax: while_loop": "lambda a: a.max() < 4, lambda a: a * 2 + y, x * y",
        "lax.linalg: cholesky_update": "jnp.triu(spd), u",
        "lax.linalg: householder_product": "x, u",
        "lax.linalg: ormqr": "x, u, y",
        "lax.linalg: lu_pivots_to_permutation": "u_int, 6",
        "lax.linalg: tridiagonal_solve": "u.at[0].set(0), 3 + x[0], v.at[-1].set(0), y",
        "nn: dot_product_attention": "cube, cube2, cube2",
        "nn: glu": "x",
        "nn: scaled_matmul": "cube, cube2, cube[..., :1], cube2[..., :1]",
        "nn.initializers: constant": "@(t)(key, (6, 6))",
        "nn.initializers: delta_orthogonal": "@(t)(key, (3, 6, 6))",
        "nn.initializers: normal orthogonal truncated_normal uniform": "@(t)(key, (6, 6))",
        "nn.initializers: glorot_normal glorot_uniform he_normal he_uniform kaiming_normal kaiming_uniform "
        "lecun_normal lecun_uniform xavier_normal xavier_uniform": "@()(key, (6, 6))",
        "nn.initializers: variance_scaling": "@(t, 'fan_in', 'truncated_normal')(key, (6, 6))",
        "random: PRNGKey key": "t_int",
        "random: bernoulli": "key, x",
        "random: bits cauchy exponential gumbel laplace logistic maxwell normal rademacher": "key, (6, 6)",
        "random: choice": "key, x, (3,), p=u",
        "random: fold_in": "key, t_int",
        "random: generalized_normal": "key, 1 + t, (6,)",
        "random: double_sided_maxwell weibull_min": "key, t, 1 + t, (6,)",
        "random: key_impl": "jax.random.key(t_int, impl=@(key))",
        "random: lognormal": "key, x",
        "random: multinomial": "key, 9.0, x",
        "random: multivariate_normal": "key, u, spd",
        "random: randint": "key, (6, 6), x_int, 9 + y_int",
        "random: t": "key, 1 + x, (6, 6)",
        "random: triangular": "key, x - 1, y, w + 1",
        "random: uniform": "key, (6, 6), minval=x, maxval=1 + y",
        "random: wrap_key_data": "x_int[:, :2].astype('uint32')",
        "image: resize": "x, (9, 3), 'linear'",
        "image: scale_and_translate": "x, (9, 3), (0, 1), 1 + u[:2], v[:2], 'linear'",
        "ffi: ffi_call": "foreign_cholesky(@, cube[..., :1] * np.eye(6, dtype='float32'))",
        "scipy.cluster.vq: vq": "x, y",
        "scipy.linalg: cho_solve": "(spd, False), x",
        "scipy.linalg: companion fiedler fiedler_companion": "u",
        "scipy.linalg: convolution_matrix": "u, 3",
        "scipy.linalg: eigh_tridiagonal": "u, v[1:], eigvals_only=True",
        "scipy.linalg: expm": "x",
        "scipy.linalg: expm_frechet": "x, y",
        "scipy.linalg: funm": "spd, jnp.sin",
        "scipy.linalg: leslie": "u, v[1:]",
        "scipy.linalg: lu_solve": "(spd, u_int), x",
        "scipy.linalg: qr_multiply": "spd, x",
        "scipy.linalg: solve_sylvester": "spd, spd + x, y",
        "scipy.ndimage: map_coordinates": "x, [5 * y, 5 * w], 1",
        "scipy.optimize: minimize": "@(lambda a: jnp.sum((a - u) ** 2), v, method='BFGS').x",
        "scipy.signal: csd": "x, y, nperseg=4",
        "scipy.signal: stft welch": "x, nperseg=4",
        "scipy.sparse.linalg: cg gmres bicgstab": "spd, u",
        "scipy.special: bernoulli": "t * @(6)",
        "scipy.special: comb": "6 + x, y",
        "scipy.special: factorial": "x",
        "scipy.special: multigammaln": "2 + x, 2",
        "scipy.special: ndtri_exp": "-x",
        "scipy.special: sph_harm_y": "u_int, u_int // 2, u, v, n_max=6",
        "scipy.special: sph_harm": "u_int // 2, u_int, u, v, n_max=6",
        "scipy.special: lpmn": "2, 2, u",
        "scipy.special: lpmn_values": "2, 2, u, True",
        "scipy.special: bessel_jn": "1 + x, v=2, n_iter=9",
        "scipy.stats.dirichlet: logpdf pdf": "u / u.sum(), v",
        "scipy.stats.multinomial: logpmf pmf": "u_int, u_int.sum(), v / v.sum()",
        "scipy.stats.multivariate_normal: logpdf pdf": "x, u, spd",
        "sparse: grad value_and_grad jacfwd jacobian jacrev": "@(lambda m: sparse.todense(m).sum() * t)(bcoo(x))",
        "sparse: bcoo_broadcast_in_dim": "bcoo(x), shape=(2, 6, 6), broadcast_dimensions=(1, 2)",
        "sparse: bcsr_broadcast_in_dim": "bcsr(x), shape=(2, 6, 6), broadcast_dimensions=(1, 2)",
        "sparse: bcoo_concatenate": "[bcoo(x), bcoo(y)], dimension=0",
        "sparse: bcsr_concatenate": "[bcsr(x), bcsr(y)], dimension=0",
        "sparse: bcoo_conv_general_dilated": (
            "bcoo(u[None, None]), v[None, None, :3], window_strides=(1,), padding='SAME'"
        ),
        "sparse: bcoo_dot_general_sampled": "x, y, w_int[:, :2], dimension_numbers=(((1,), (0,)), ((), ()))",
        "sparse: bcoo_dynamic_slice": "bcoo(x), (t_int % 4, 1), (2, 3)",
        "sparse: bcoo_extract": "bcoo(x), y",
        "sparse: bcoo_gather": f"bcoo(x), {_GATHER}",
        "sparse: bcoo_multiply_dense": "bcoo(x), y",
        "sparse: bcoo_multiply_sparse": "bcoo(u), bcoo(v)",
        "sparse: bcoo_slice": "bcoo(x), start_indices=(1, 0), limit_indices=(5, 6)",
        "sparse: bcoo_squeeze": "bcoo(x[None]), dimensions=(0,)",
        "sparse: bcoo_update_layout": "bcoo(x, n_batch=1), n_batch=0",
        "sparse: bcsr_extract": "u_int, np.arange(7), x",
        "sparse: random_bcoo": "key, (6, 6), nse=6",
        "sparse: sparsify": "@(lambda a, b: jnp.sin(a).T.dot(b))(bcoo(x), y)",
        "sparse: todense": "bcoo(x)",
        "sparse.linalg: lobpcg_standard": "spd, x[:, :1], m=3",
        "sparse.linalg: spsolve": "1 + u, np.arange(6), np.arange(7), v",
        "ode: odeint": "lambda a, time, rate: -rate * a, u, np.float32([0, 0.5, 1]), t",
        "checkify: checkify": "@(lambda a: jnp.log(a)[u_int] / a, checkify.all_checks)(x)[1]",
        "checkify: check debug_check": "checkify.checkify(lambda a: (@(a.min() > 0, '{}', a[0]), a * 2))(x)[1]",
        "checkify: check_error": (
            "checkify.checkify(lambda a: (@(checkify.checkify(jnp.log, checkify.nan_checks)(a)[0]), a * 2))(x)[1]"
        ),
        "pallas: pallas_call": _kernel("put(out, a[...] * b[...])", "x, y").replace("pallas.pallas_call", "@"),
        "pallas: program_id num_programs": _stores("a[...] + @(0)", _ROW_BLOCKS),
        "pallas: ds dslice": _stores("a[...] + a[@(2, 1), :]"),
        "pallas: when": _kernel("(put(out, a[...]), @(a[0, 0] < 0.5)(lambda: put(out, -a[...])))[0]"),
        "pallas: loop": _kernel("@(0, 2)(lambda n: put(out, a[...] + n))"),
        "pallas: multiple_of": _stores("a[...] + @(pallas.program_id(0) * 2, 2)", _ROW_BLOCKS),
        "pallas: broadcast_to": _stores("@(a[0, :], (6, 6))"),
        "pallas: debug_check": _kernel("(@(a[0, 0] > 0, 'positive'), put(out, a[...]))[1]"),
        "pallas: dot": _stores("@(a[...], a[...])"),
        "pallas: reciprocal": _stores("@(a[...])"),
        "pallas: load": _stores("@(a, ...)"),
        "pallas: store swap": _kernel("(@(out, ..., a[...]), None)[1]"),
        "pallas: align_to cdiv": "x_int, 4",
        "pallas: next_power_of_2": "x * @(6)",
        "pallas: strides_from_shape": "t * np.array(@(x.shape))",
        "pallas: empty": "jnp.zeros_like(@((6,), 'float32')) + u",
        "pallas: empty_like": "jnp.zeros_like(@(x))",
        "pallas: estimate_cost": "t * @(jnp.dot, x, y).flops",
        "pallas: run_state": "@(lambda out: put(out, out[...] * y))(x * y)",
    }
)

# Further calls of a function, which take another path through it.
FORMS = {
    "numpy.pad": _options("x, 2", "mode", "edge wrap reflect symmetric linear_ramp maximum mean median"),
    "numpy.quantile": _options("x, t, axis=1", "method", "nearest midpoint"),
    "numpy.searchsorted": _options("jnp.sort(u), x", "method", "sort compare_all scan_unrolled"),
    "numpy.isin": _options("x_int, u_int", "method", "sort binary_search"),
    "numpy.take": _options("x, 2 * u_int, axis=1", "mode", "clip wrap"),
    "numpy.convolve": _options("u, v[:3]", "mode", "same valid"),
    "numpy.histogram": {"edges": "x, jnp.sort(u)"},
    "numpy.repeat": {"counts": "x, u_int, axis=1, total_repeat_length=9"},
    "numpy.roll": {"traced": "x, t_int, axis=1"},
    "numpy.interp": {"period": "x, u, v, period=0.5"},
    "numpy.add": {
        "reduce": "@.reduce(x, where=mask)",
        "accumulate": "@.accumulate(x)",
        "at": "@.at(x, u_int, y, inplace=False)",
        "reduceat": "@.reduceat(u, jnp.sort(v_int))",
        "outer": "@.outer(u, v)",
    },
    "numpy.asarray": {
        "index": "@(x)[u_int, v_int]",
        "row": "@(x)[t_int]",
        "set": "@(x).at[t_int].set(u)",
        "add": "@(x).at[u_int].add(y)",
        "set_slice": "@(x).at[:, 1:3].set(t)",
    },
    "numpy.linalg.qr": _options("spd", "mode", "complete r raw"),
    "numpy.linalg.norm": {"spectral": "x, 2", **_options("x", "ord", "nuc")},
    "numpy.linalg.matrix_power": {"negative": "spd, -3"},
    "numpy.linalg.det": {"small": "spd[:3, :3]"},
    "numpy.linalg.slogdet": _options("spd", "method", "qr"),
    "lax.conv_general_dilated": {
        "grouped": "cube, cube2[:, :2, :3], (1,), 'SAME', feature_group_count=3",
        "strided": "cube, cube2[..., :3], (2,), 'VALID', rhs_dilation=(2,)",
    },
    "lax.fori_loop": {"traced": "0, t_int, lambda n, a: a * y + n, x * y + t_int"},
    "lax.map": {"batches": "lambda a: a * u, x, batch_size=4"},
    "lax.reduce_window": {"sum": "x, 0.0, lax.add, (2, 3), (1, 2), 'SAME'"},
    "lax.sort": {"keys": "(x_int, y, w), num_keys=2"},
    "nn.dot_product_attention": {
        "masked": "image, image, image, mask=mask[:, None, None]",
        "lengths": "image, image, image, query_seq_lengths=1 + u_int, key_value_seq_lengths=1 + v_int",
        "grouped": "image, image[:, :, :2], image[:, :, :2], local_window_size=2",
    },
    "random.categorical": {"several": "key, x, shape=(3, 6), replace=False"},
    "random.choice": {"uniform": "key, x, (3,), replace=False"},
    "random.multivariate_normal": _options("key, u, spd", "method", "svd eigh"),
    "random.normal": {"complex": "key, (6,), 'complex64'", "raw_key": "jax.random.key_data(key), (6,)"},
    "random.poisson": {"large": "key, 50 * x"},
    "image.resize": _options("x, (9, 3)", "method", "nearest cubic lanczos3"),
    "scipy.linalg.solve": _options("spd, x", "assume_a", "pos"),
    "scipy.linalg.polar": _options("spd", "method", "svd"),
    "scipy.linalg.solve_sylvester": _options("spd, spd + x, y", "method", "eigen"),
    "scipy.ndimage.map_coordinates": _options("x, [9 * y, 9 * w], 0", "mode", "mirror wrap"),
    "scipy.signal.convolve": _options("x, y", "method", "fft"),
    "scipy.sparse.linalg.gmres": _options("spd, u", "solve_method", "incremental"),
    "pallas.pallas_call": {"grid": _stores("a[...] * 3", _ROW_BLOCKS).replace("pallas.pallas_call", "@")},
}

NOT_TRIED = _each(
    {
        "lax: all_gather all_to_all axis_index axis_size pbroadcast pcast pmax pmean pmin ppermute pshuffle psum "
        "psum_scatter psum_scatter_start pswapaxes ragged_all_to_all pvary psend precv all_gather_invariant "
        "with_sharding_constraint": "It means nothing unsharded. The families manual, modes and placement have these.",
        "numpy: fromfile fromiter load save savez from_dlpack array_repr array_str": (
            "It moves data between the host and jax, untraced."
        ),
        "numpy: trim_zeros": "Its result's shape depends on values, so it cannot be traced.",
        "numpy: get_printoptions set_printoptions printoptions": "It is a setting, with no array.",
        "pallas: enable_debug_checks enable_poison_buffers pallas_export_experimental": (
            "It is a setting, with no array."
        ),
        "ffi: build_ffi_lowering_function ffi_lowering include_dir pycapsule register_ffi_target register_ffi_type "
        "register_ffi_type_id register_ffi_target_as_batch_partitionable": "It builds or registers foreign code.",
        "pallas: delay empty_ref_like get_global kernel lower_as_mlir pad_ref select_ref semaphore_read "
        "semaphore_signal semaphore_wait": "It is for an accelerator's kernels.",
        "pallas: debug_print": "It only prints.",
    }
)
