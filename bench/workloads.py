"""The table of workloads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

import mmd_cuda
from mmd_cuda import Energy, Gaussian, Laplace, Matern, Polynomial, RationalQuadratic, mmd2

from . import dense, inputs, ranks, rivals, truth
from .cases import ASIDE, BACKEND, OURS, RIVAL, Contender, Function, Shape, Shapes, Workload, always, eager_and_compiled
from .data import typical_distance

Prepare = Callable[..., Function]
PERMUTATIONS = 999
LOSS_FORWARD, NEW_SHAPE = "loss-forward", "ours-new-shape"
NOWHERE = Shapes((), ())


def _grid(rows: Sequence[int], features: Sequence[int]) -> list[Shape]:
    return [Shape(n, n, d) for d in features for n in rows]


def _ours(prepare: Prepare) -> list[Contender]:
    forced = [Contender(f"ours-{name}", BACKEND, prepare, backend=name) for name in ("cuda", "triton", "torch")]
    return [Contender("ours", OURS, prepare), *forced]


def _loss(title: str, cpu: Shapes, gpu: Shapes, ladder: tuple[float, int] = (2.0, 5), **changes: Any) -> Workload:
    """`get_MMD` with the `kernel_mul` and `kernel_num` of `ladder`."""
    ratio, terms = ladder
    scales = tuple(ratio ** (step - terms // 2) for step in range(terms))
    naive = always(partial(rivals.naive, scales=scales))
    three_product = always(partial(rivals.three_product, scales=scales))
    keops = always(partial(rivals.keops, scales=scales))
    contenders = [
        *_ours(always(partial(mmd_cuda.get_MMD, kernel_mul=ratio, kernel_num=terms))),
        Contender("three-product-compiled", RIVAL, three_product, matrices=2.5, compiled=True),
        Contender("three-product", RIVAL, three_product, matrices=terms + 3),
        Contender("keops", RIVAL, keops, packages=("pykeops",), dtypes=("float32",)),
        _geomloss(lambda *_: rivals.geomloss(scales), terms + 3),
        Contender("naive-compiled", RIVAL, naive, matrices=4, compiled=True),  # it stores no differences
        Contender("naive", RIVAL, naive, matrices=terms + 5, cubes=4),
    ]
    exact = partial(truth.ladder_loss, scales=scales)
    workload = Workload(title, inputs.both_sides, contenders, exact, cpu, gpu, has_floor=ladder == (2.0, 5))
    return workload._replace(**changes)


def _family(
    title: str,
    make_inputs: Any,
    ours: Prepare,
    formula: Prepare,
    matrices: float,
    shapes: tuple[Shape, Shape, Shape],
    *others: Contender,
) -> Workload:
    """Ours beside a dense formula, at a small shape, a large one for the CPU and a large one for the GPU."""
    small, large_cpu, large_gpu = shapes
    contenders = [*_ours(ours), *eager_and_compiled("dense", formula, matrices=matrices), *others]
    cpu, gpu = (Shapes([small], [small, large]) for large in (large_cpu, large_gpu))
    return Workload(title, make_inputs, contenders, truth.in_float64(formula, matrices), cpu, gpu)


def _sizes(small: int, large_cpu: int, large_gpu: int, d: int) -> tuple[Shape, Shape, Shape]:
    return Shape(small, small, d), Shape(large_cpu, large_cpu, d), Shape(large_gpu, large_gpu, d)


def _geomloss(prepare: Prepare, matrices: float) -> Contender:
    return Contender("geomloss", RIVAL, prepare, matrices, packages=("geomloss",), dtypes=("float32", "tf32"))


def _samples_loss(name: str, blur: Callable[[float], float]) -> list[Contender]:
    """GeomLoss' own kernels, dense and on KeOps. `blur` converts a bandwidth."""

    def prepare(x: Tensor, y: Tensor, y_weights: Tensor | None = None, *, backend: str) -> Function:
        from geomloss import SamplesLoss

        half = SamplesLoss(name, blur=blur(typical_distance(x)), backend=backend)
        if y_weights is None:
            return lambda x, y: 2 * half(x, y)
        x_weights = y_weights.new_full((len(x),), 1 / len(x))
        return lambda x, y, y_weights: 2 * half(x_weights, x, y_weights, y)

    online = _geomloss(partial(prepare, backend="online"), 0)
    return [
        _geomloss(partial(prepare, backend="tensorized"), 5),
        online._replace(name="geomloss-online", packages=("geomloss", "pykeops"), dtypes=("float32",)),
    ]


def _radial(kernel: Callable[[float], mmd_cuda.Kernel], f: dense.Profile, *others: Contender) -> Workload:
    return _family(
        f"mmd2 under {kernel.__name__}, with a fixed bandwidth",
        inputs.both_sides,
        lambda x, y: partial(mmd2, kernel=kernel(typical_distance(x))),
        always(partial(dense.fixed_mmd, f=f)),
        6,
        _sizes(128, 2048, 8192, 64),
        *others,
    )


def _reference_mmd(x: Tensor, reference: Tensor, weights: Tensor) -> Function:
    loss = mmd_cuda.ReferenceMMD(reference, Gaussian(typical_distance(x)), weights=weights)
    return lambda x, *_: loss(x)


def _learned_mmd(x: Tensor, y: Tensor, bandwidth: Tensor) -> Function:
    kernel = Gaussian(bandwidth, rivals.LADDER)
    return lambda x, y, _: mmd2(x, y, kernel)


def _jmmd(*layers: Tensor) -> Tensor:
    return mmd_cuda.jmmd(layers[::2], layers[1::2], estimator="unbiased")


def _poly_mmd(*_: Tensor) -> Function:
    from torchmetrics.image.kid import poly_mmd

    return poly_mmd


def _test(x: Tensor, y: Tensor) -> Function:
    kernel = Gaussian(typical_distance(x))
    return lambda x, y: mmd_cuda.two_sample_test(x, y, kernel, permutations=PERMUTATIONS).statistic


def _dense_test(permutations: int) -> Prepare:
    return always(lambda x, y: dense.permutation_test(x, y, permutations)[0])


def _test_statistic(x: Tensor, y: Tensor) -> Function:
    return partial(mmd2, kernel=Gaussian(typical_distance(x)), estimator="unbiased")


def _off_grid(cpu: list[Shape], gpu: list[Shape]) -> tuple[Shapes, Shapes]:
    return Shapes(cpu[:1], cpu), Shapes(gpu[:1], gpu)


_GET_MMD = always(mmd_cuda.get_MMD)
_VARIANTS = _off_grid(_grid((128, 2048), (64,)), _grid((128, 8192), (64, 512)))
_GAUSSIAN_LOSSES = _samples_loss("gaussian", lambda bandwidth: (bandwidth / 2) ** 0.5)

WORKLOADS: dict[str, Workload] = {
    "grid": _loss(
        "get_MMD on the grid of the speed contract",
        Shapes(
            [*_grid((32, 256, 1024), (3, 64)), Shape(4096, 4096, 64), *_grid((32, 256), (256,))],
            [*_grid((32, 256, 4096, 16384), (3, 64, 256)), *_grid((32, 256, 4096), (2048,))],
        ),
        Shapes(_grid((32, 1024, 16384), (3, 64, 256)), _grid((32, 128, 1024, 4096, 16384, 65536), (3, 64, 256, 2048))),
    ),
    "odd": _loss(
        "get_MMD at odd sizes, next to the thresholds between paths",
        *_off_grid(
            [Shape(129, 131, 257), *_grid((2001,), (9, 129))],
            [Shape(129, 131, 257), Shape(257, 259, 65), *_grid((8191,), (9, 33, 65, 129, 1001))],
        ),
    ),
    "lopsided": _loss(
        "get_MMD with n far from m",
        *_off_grid(
            [Shape(8, 500, 64), Shape(700, 9300, 64)],
            [Shape(8, 500, 64), Shape(32, 16384, 256), Shape(7000, 93000, 64)],
        ),
    ),
    "one-side": _loss("get_MMD with no gradient for the target", *_VARIANTS, inputs=inputs.one_side, has_floor=False),
    "ladder-3x3": _loss("get_MMD with kernel_mul=3 and kernel_num=3", *_VARIANTS, ladder=(3.0, 3)),
    "ladder-1.5x10": _loss("get_MMD with kernel_mul=1.5 and kernel_num=10", *_VARIANTS, ladder=(1.5, 10)),
    "guassian_kernel": _family(
        "guassian_kernel",
        inputs.both_sides,
        always(mmd_cuda.guassian_kernel),
        always(dense.pooled_kernel),
        12,
        _sizes(32, 1024, 4096, 256),
        Contender("naive", RIVAL, always(rivals.naive_kernel), matrices=10, cubes=4),
    ),
    "million": _loss(
        "get_MMD on a million rows a side", NOWHERE, Shapes((), _grid((10**6,), (64,))), contenders=_ours(_GET_MMD)
    ),
    "first-call": _loss(
        "The first call of a new process, with Triton's cache cold, and then a call with other sizes",
        Shapes((), _grid((64,), (256,))),
        Shapes((), [Shape(64, 64, 256), *_grid((4096,), (3, 64, 256))]),
        contenders=[
            Contender("ours", OURS, _GET_MMD),
            Contender(NEW_SHAPE, ASIDE, always(lambda x, y: mmd_cuda.get_MMD(x[:-7], y[:-13]))),
        ],
        truth=None,
        has_floor=False,
        new_process=True,
    ),
    "energy": _family(
        "Batched mmd2 under Energy",
        inputs.both_sides,
        lambda x, y: partial(mmd2, kernel=Energy(), batched=x.ndim == 3),
        always(partial(dense.mmd, profile=dense.energy)),
        5,
        (Shape(512, 512, 3, 16), Shape(512, 512, 64, 16), Shape(4096, 4096, 64, 16)),
        *_samples_loss("energy", lambda _: 1.0),
    ),
    "reference": _family(
        "ReferenceMMD: fresh rows against a weighted reference, under one Gaussian",
        inputs.weighted_reference,
        _reference_mmd,
        dense.reference_mmd,
        4,
        (Shape(128, 1024, 64), Shape(8192, 4096, 64), Shape(8192, 4096, 64)),
        *_GAUSSIAN_LOSSES,
    ),
    "lmmd": _family(
        f"lmmd with {inputs.CLASSES} classes",
        inputs.with_classes,
        always(mmd_cuda.lmmd),
        always(dense.lmmd),
        12,
        _sizes(32, 1024, 4096, 256),
        Contender("dsan", RIVAL, always(dense.dsan_lmmd), matrices=10, cubes=4),
    ),
    "jmmd": _family(
        f"Unbiased jmmd of the features and {inputs.CLASSES} outputs",
        inputs.two_layers,
        always(_jmmd),
        dense.jmmd,
        22,
        _sizes(32, 1024, 4096, 256),
        Contender("tllib", RIVAL, dense.tllib_jmmd, matrices=20 + inputs.CLASSES, cubes=4),
    ),
    "kid": _family(
        "KID: unbiased mmd2 under Polynomial, without gradient",
        inputs.constant,
        always(partial(mmd2, kernel=Polynomial(), estimator="unbiased")),
        always(dense.kid),
        2,
        _sizes(1000, 4096, 16384, 2048),
        Contender("torchmetrics", RIVAL, _poly_mmd, matrices=2, packages=("torchmetrics",)),
    ),
    "median": _family(
        "mmd2 under one Gaussian at the median bandwidth",
        inputs.both_sides,
        always(partial(mmd2, kernel=Gaussian("median"))),
        always(dense.median_mmd),
        8,
        _sizes(128, 2048, 8192, 64),
    ),
    "learned": _family(
        "mmd2 under five Gaussians with a learned bandwidth",
        inputs.with_bandwidth,
        _learned_mmd,
        always(dense.learned_mmd),
        7,
        _sizes(128, 2048, 8192, 64),
    ),
    "gaussian": _radial(Gaussian, dense.gaussian, *_GAUSSIAN_LOSSES),
    "laplace": _radial(Laplace, dense.laplace, *_samples_loss("laplacian", lambda bandwidth: bandwidth**0.5)),
    "matern": _radial(Matern, dense.matern),
    "rational-quadratic": _radial(RationalQuadratic, dense.inverse_quadratic),
    "witness": _family(
        "witness at n points, with their gradient",
        inputs.with_queries,
        always(mmd_cuda.witness),
        always(dense.witness),
        5,
        _sizes(128, 2048, 8192, 64),
    ),
    "kernel_matrix": _family(
        "kernel_matrix",
        inputs.both_sides,
        always(mmd_cuda.kernel_matrix),
        always(dense.kernel_matrix),
        4,
        _sizes(128, 2048, 8192, 64),
    ),
    "linear": _family(
        "mmd2 with the linear estimator",
        inputs.both_sides,
        always(partial(mmd2, estimator="linear")),
        always(dense.linear_mmd),
        0,
        _sizes(128, 65536, 1 << 20, 64),
    ),
    "test": Workload(
        f"two_sample_test with {PERMUTATIONS} permutations, under one Gaussian of fixed bandwidth",
        inputs.constant,
        [
            *_ours(_test),
            Contender("dense", RIVAL, _dense_test(PERMUTATIONS), matrices=2.5),
            Contender(LOSS_FORWARD, ASIDE, _test_statistic),
        ],
        truth.in_float64(_dense_test(0), 2.5),
        Shapes(_grid((500,), (256,)), _grid((500, 5000), (256,))),
        Shapes(_grid((500, 20000), (256,)), _grid((500, 20000), (256,))),
    ),
    "ranks": Workload(
        "One rank's share of the global batch",
        inputs.constant,
        ranks.CONTENDERS,
        None,
        Shapes(_grid((1024,), (64,)), _grid((8 * 1024,), (64,))),
        Shapes(_grid((8 * 16384,), (64,)), _grid((8 * 16384,), (64, 256))),
    ),
}
