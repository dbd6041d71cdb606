"""The fixed workloads: their data, their contenders and their targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.contenders import (
    downloads,
    end_to_end,
    gpu,
    limit,
    ours,
    peers,
    plain_dask,
    plain_numpy,
    small,
)
from benchmarks.dataset import Dataset
from benchmarks.tables import memory_bytes
from benchmarks.targets import (
    OURS,
    Accurate,
    Target,
    error_within,
    faster,
    peak_under,
    peak_within,
    time_under,
    time_within,
)
from benchmarks.trial import Case, Contender


@dataclass(frozen=True)
class Entry:
    """A contender in a workload."""

    name: str
    contender: Contender
    slow: bool = False  # over about 30 s at full size on two cores
    case: Case | None = None  # if not the workload's
    own_memory: bool = True  # False if the work happens in other processes


@dataclass(frozen=True)
class Workload:
    """One table. Workloads named "group/part" can be run together as "group"."""

    name: str
    case: Case
    entries: list[Entry]
    targets: list[Target | Accurate]
    scalable: bool = True
    by_default: bool = True


TALL = Case(Dataset(2_000_000, 256, (32_768, 256)), k=16)
EMBED = Case(Dataset(500_000, 1024, (8192, 1024)), k=64)
WIDE = Case(Dataset(16_000, 32_000, (256, 32_000)), k=20)
SPANNING = Case(Dataset(2000, 500_000, (2000, 4096)), k=20)
STEEP = Case(Dataset(500_000, 128, (16_384, 128), "float64", values="steep"), k=128)
SPARSE = Case(Dataset(500_000, 2000, (20_000, 2000), values="sparse", layout="anndata"), k=50)
GRID = Case(Dataset(4000, 64_800, (100, 64_800), layout="grid"), k=20)
TINY_CHUNKS = Case(Dataset(100_000, 256, (10, 256)), k=16)
FLAT = Case(Dataset(3000, 100_000, (3000, 2000), "int8", values="flat"), k=10)
SPIKES = Case(Dataset(6000, 50_000, (100, 50_000), values="spikes"), k=15)
SQUARE = Case(Dataset(32_000, 32_000, (256, 32_000)), k=20)
BROAD = Case(Dataset(100_352, 4096, (2048, 4096), repeats=4), k=256)
TERABYTE = Case(Dataset(10**9, 256, (32_768, 256), layout="virtual"), k=16)
COUNTS = Case(
    Dataset(100_000, 10_000, (5000, 10_000), values="raw counts", layout="anndata"),
    k=50,
    option="log-normalise",
)
JOINT = Case(Dataset(3000, 57_600, (100, 57_600), layout="joint"), k=20)
GAPS = Case(replace(TALL.dataset, values="many gaps"), TALL.k, option="estimate")
DOCUMENTS = Case(Dataset(600_000, 384, (50_000, 384), layout="documents"), k=64)

FIT = Entry(OURS, ours.fit)
RUN = Entry(OURS, ours.run_job)
LIMIT = Entry("limit", limit.read_and_product)
DASK32 = Entry("plain Dask float32", plain_dask.fit)
DASK64 = Entry("plain Dask float64", partial(plain_dask.fit, dtype="float64"))
DASK_ML = Entry("dask-ml", peers.dask_ml)
EIGH = Entry("scikit-learn in memory", partial(peers.sklearn_in_memory, solver="covariance_eigh"))
RANDOMIZED = replace(EIGH, contender=peers.sklearn_in_memory)
INCREMENTAL = Entry("scikit-learn IncrementalPCA", peers.sklearn_incremental, slow=True)
INTELEX = Entry("scikit-learn-intelex", peers.intelex_incremental)
XEOFS = Entry("xeofs on Dask", peers.xeofs, slow=True)
ACCURATE = Accurate()


def _tall_repeated(repeats: int, linked: bool = True) -> Case:
    dataset = replace(TALL.dataset, repeats=repeats, linked=linked)
    return replace(TALL, dataset=dataset.scaled(1))


def _solvers() -> list[Workload]:
    dense = [FIT, LIMIT, DASK32, DASK64, EIGH, INTELEX, DASK_ML, INCREMENTAL]
    exact = Entry("dask-ml exact", partial(peers.dask_ml, svd_solver="full"), slow=True)
    iterated = Entry(
        "dask-ml 4 power iterations",
        partial(peers.dask_ml, svd_solver="randomized", iterated_power=4),
    )
    # zstd takes about a tenth off these values, and the files too must outgrow the memory.
    repeats = int(1.2 * memory_bytes() / (4 * TALL.dataset.rows * TALL.dataset.features)) + 1
    return [
        Workload("tall", TALL, [*dense, exact], [
            ACCURATE,
            faster(2, DASK32.name, EIGH.name),
            faster(15, INCREMENTAL.name),
            time_within(1.25, LIMIT.name),
        ]),
        Workload("embed", EMBED, dense, [
            ACCURATE,
            faster(3, INTELEX.name),
            faster(20, INCREMENTAL.name),
            time_within(1.15, LIMIT.name),
        ]),
        Workload("wide", WIDE, [FIT, LIMIT, RANDOMIZED, DASK_ML, iterated, XEOFS], [
            ACCURATE, faster(2, RANDOMIZED.name),
        ]),
        Workload("wide-1GB", replace(WIDE, option="memory"), [FIT, RANDOMIZED], [
            ACCURATE, faster(1, RANDOMIZED.name), peak_under(1000),
        ]),
        Workload("wide-stream", WIDE, [Entry(OURS, ours.partial_fit), INCREMENTAL], [
            faster(3, INCREMENTAL.name), error_within(0.1, INCREMENTAL.name),
        ]),
        Workload("spanning", SPANNING, [FIT, LIMIT, XEOFS], [ACCURATE, faster(3, XEOFS.name)]),
        Workload("steep", STEEP, [FIT, LIMIT, replace(INCREMENTAL, slow=False), DASK64], [
            ACCURATE, faster(3, INCREMENTAL.name),
        ]),
        Workload(
            "beyond-memory",
            replace(_tall_repeated(repeats, linked=False), option="memory"),
            [Entry(OURS, ours.fit_job)],
            [ACCURATE, peak_under(1000)],
            by_default=False,
        ),
    ]  # fmt: skip


def _spectra() -> list[Workload]:
    gram = Entry("NumPy Gram matrix", plain_numpy.gram)
    arpack = Entry("scikit-learn ARPACK", partial(peers.sklearn_sparse, solver="arpack"))
    run = Entry("streampca run", ours.run_job, slow=True)
    genes = Dataset(60_000, 20_000, (2000, 20_000), values="genes", density=0.07, layout="anndata")
    few_genes = replace(genes, rows=300_000, features=2500, chunks=(20_000, 2500), density=0.05)
    return [
        Workload("flat", FLAT, [FIT, gram], [ACCURATE, faster(1, gram.name)]),
        Workload("share", replace(SPIKES, k=0.95), [FIT, gram, run], [
            ACCURATE, faster(1, gram.name), time_within(2, gram.name, subject=run.name),
        ]),
        Workload("spikes/all-memory", SPIKES, [FIT, RANDOMIZED], [
            ACCURATE, faster(2, RANDOMIZED.name),
        ]),
        Workload("spikes/1GB", replace(SPIKES, option="memory"), [FIT, RANDOMIZED], [
            ACCURATE, faster(1.5, RANDOMIZED.name), peak_under(1000),
        ]),
        *(
            Workload(name, case, [FIT, arpack], [ACCURATE, faster(3, arpack.name)])
            for name, case in (
                ("genes/all", Case(genes, k=50)), ("genes/variable", Case(few_genes, k=40)),
            )
        ),
    ]  # fmt: skip


def _streams() -> list[Workload]:
    entries = [Entry(OURS, ours.partial_fit), Entry("float32 loop", plain_numpy.float32_loop)]
    return [
        Workload(
            f"stream/{width}-{values}",
            Case(Dataset(2048 * batches, width, (2048, width), values=values), 64, "numpy"),
            entries,
            [ACCURATE, faster(1, "float32 loop")],
        )
        for batches, width in ((100, 768), (16, 4096))
        for values in ("decaying", "normalised")
    ]


def _object_store() -> list[Workload]:
    obstore = Entry("download by obstore", downloads.by_obstore)
    by_zarr = Entry("download by zarr", downloads.by_zarr)
    dask = Entry("plain Dask on 32 threads", downloads.dask_on_32_threads)
    run = Entry("streampca run", ours.run_job)
    large = Dataset(800_000, 200, (10_000, 200))
    small_chunks = replace(large, chunks=(1400, 200))
    layouts = {
        "8MB": large,
        "1MB": small_chunks,
        "shards": replace(small_chunks, codec="shards", chunks_in_a_shard=20),
        "200kB": replace(large, rows=200_000, chunks=(250, 200)),
    }
    workloads = []
    for name, dataset in layouts.items():
        case = Case(dataset, 12, "s3")
        tight = Entry("streampca under 1GB", ours.fit, case=replace(case, option="memory"))
        targets: list[Target | Accurate] = [
            ACCURATE,
            time_within(1.25, obstore.name),
            time_within(1.25, obstore.name, subject=tight.name),
            faster(2, by_zarr.name),
            faster(4, dask.name),
            time_within(2.5, OURS, subject=run.name),
        ]
        entries = [FIT, tight, obstore, by_zarr, dask, run]
        workloads.append(Workload(f"s3/{name}", case, entries, targets))
    return workloads


def _sources() -> list[Workload]:
    sparse_peers = [
        Entry("scanpy on Dask", peers.scanpy_on_dask),
        Entry("scikit-learn eigh", partial(peers.sklearn_sparse, solver="covariance_eigh")),
        Entry("scikit-learn ARPACK", partial(peers.sklearn_sparse, solver="arpack")),
    ]
    grid_peers = [
        replace(XEOFS, slow=False),
        Entry("xeofs in memory", partial(peers.xeofs, in_memory=True)),
    ]
    dataset = replace(TALL.dataset, rows=1_000_000)
    cases = {
        layout: Case(replace(dataset, layout=layout), TALL.k)
        for layout in ("npy", "netcdf", "parquet", "zip", "h5ad")
    } | {"dask": Case(dataset, TALL.k, container="dask")}
    return [
        Workload("sparse", SPARSE, [FIT, *sparse_peers], [
            ACCURATE, faster(4, *(peer.name for peer in sparse_peers)),
        ]),
        Workload("grid", GRID, [FIT, *grid_peers], [
            ACCURATE, faster(3, *(peer.name for peer in grid_peers)),
        ]),
        *(
            Workload(f"sources/{name}", case, [FIT, LIMIT], [
                ACCURATE, time_within(1.3, LIMIT.name),
            ])
            for name, case in cases.items()
        ),
        Workload("tiny-chunks", TINY_CHUNKS, [FIT, Entry("zarr's read", limit.read)], [
            ACCURATE, time_within(1.3, "zarr's read"),
        ]),
    ]  # fmt: skip


def _jobs() -> list[Workload]:
    one, two = (
        Entry(name, partial(ours.fit_on_cluster, workers=count), own_memory=False)
        for count, name in ((1, "1 worker process"), (2, "2 worker processes"))
    )
    its_fit = Entry("its fit", ours.fit_job)
    shorter = Entry("a tenth of the rows", ours.run_job, case=TALL)
    return [
        Workload("run", TALL, [RUN, Entry("plain Dask", plain_dask.run)], [
            ACCURATE, faster(2, "plain Dask"), peak_under(500),
        ]),
        Workload("run10", _tall_repeated(10), [RUN, shorter], [
            peak_under(500), peak_within(1.1, shorter.name),
        ]),
        Workload("run-spanning", replace(SPANNING, option="memory"), [RUN, its_fit], [
            ACCURATE, time_within(2.5, its_fit.name), peak_under(1000),
        ]),
        Workload("update", TALL, [Entry(OURS, ours.update_job, own_memory=False),
                                  Entry("a full fit", ours.fit_job)], [
            ACCURATE, time_within(0.05, "a full fit"),
        ]),
        Workload("checkpoint", TALL, [Entry(OURS, ours.fit_job),
                                      Entry("the estimator", ours.fit)], [
            time_within(1.03, "the estimator"),
        ]),
        Workload("cluster", TALL, [FIT, one, two], [
            faster(1.7, one.name, subject=two.name), time_within(1.25, OURS, subject=two.name),
        ]),
        *(
            Workload(f"graph/{name}", TERABYTE, [Entry(OURS, build)], [time_under(1)], False)
            for name, build in (("transform", ours.transform_graph), ("fit", ours.plan_fit))
        ),
    ]  # fmt: skip


def _end_to_end() -> list[Workload]:
    scanpy = Entry("scanpy on Dask", end_to_end.counts_by_scanpy)
    xeofs = [
        Entry("xeofs on Dask", end_to_end.joint_eofs_by_xeofs, slow=True),
        Entry("xeofs in memory", partial(end_to_end.joint_eofs_by_xeofs, in_memory=True)),
    ]
    complete = Entry("the complete data", ours.fit, case=TALL)
    sklearn = Entry("pyarrow and scikit-learn", end_to_end.parquet_by_sklearn)
    short_joint = Case(replace(JOINT.dataset, rows=600), JOINT.k, option="memory")

    def flat(name: str, case: Case, contender: Callable[..., object]) -> Workload:
        once = Entry("a tenth of the rows", contender)
        entries = [Entry(OURS, partial(contender, copies=10)), once]
        return Workload(f"ten-times/{name}", case, entries, [peak_within(1.1, once.name)])

    return [
        Workload("counts", COUNTS, [Entry(OURS, end_to_end.counts), scanpy], [
            ACCURATE, faster(3, scanpy.name),
        ]),
        Workload("joint", JOINT, [Entry(OURS, end_to_end.joint_eofs), *xeofs], [
            ACCURATE, faster(3, *(peer.name for peer in xeofs)),
        ]),
        Workload("gaps", GAPS, [FIT, complete], [time_within(4, complete.name)]),
        Workload("parquet", DOCUMENTS, [Entry(OURS, end_to_end.parquet), sklearn], [
            ACCURATE, faster(2, sklearn.name),
        ]),
        flat("counts", COUNTS, end_to_end.counts),
        flat("gaps", replace(GAPS, dataset=GAPS.dataset.scaled(0.25)), end_to_end.gaps),
        flat("parquet", DOCUMENTS, end_to_end.parquet),
        # Wide data stays in memory between passes if it can, so only a budget bounds the peak.
        Workload("ten-times/joint", short_joint, [
            Entry(OURS, partial(end_to_end.joint_eofs, copies=10)),
        ], [peak_under(1000)]),
    ]  # fmt: skip


def _many_cores() -> list[Workload]:
    """Sized for about 16 cores and 100 GB."""
    run = Entry("streampca run", ours.run_job)
    near_the_limit = [ACCURATE, time_within(1.2, LIMIT.name)]
    run_near_its_fit = time_within(2.2, OURS, subject=run.name)

    def four_times(rows: int, features: int, chunk_rows: int, k: int) -> Case:
        dataset = Dataset(rows // 4, features, (chunk_rows, features), repeats=4)
        return Case(dataset.scaled(1), k)

    tall = four_times(8_000_000, 256, 32_768, 16)
    batches = Case(Dataset(40_960, 4096, (2048, 4096)), 256, "numpy")
    loop = Entry("float32 loop", plain_numpy.float32_loop)
    workloads = [
        Workload("tall", tall, [FIT, LIMIT, DASK32, run], [*near_the_limit, run_near_its_fit]),
        Workload("memory", replace(TALL, container="numpy"), [FIT, LIMIT, EIGH], near_the_limit),
        Workload("small-chunks", four_times(8_000_000, 64, 1000, 8), [FIT, LIMIT], near_the_limit),
        Workload("embed", four_times(2_000_000, 1024, 8192, 64), [FIT, LIMIT, DASK32, run], [
            *near_the_limit, run_near_its_fit,
        ]),
        Workload("broad", BROAD, [FIT, LIMIT], near_the_limit),
        Workload("stream", batches, [Entry(OURS, ours.partial_fit), loop], [
            ACCURATE, faster(1, loop.name),
        ]),
        Workload("square", SQUARE, [FIT, RANDOMIZED, run], [ACCURATE, run_near_its_fit]),
        Workload("spanning", SPANNING, [FIT, LIMIT], near_the_limit),
    ]  # fmt: skip
    return [replace(each, name=f"many-cores/{each.name}", by_default=False) for each in workloads]


def _gpu() -> list[Workload]:
    """TorchDR is not in the `peers` extra, since it would bring PyTorch."""
    batches = Case(Dataset(40_960, 4096, (2048, 4096)), 256, "numpy")
    by_svd = Entry("TorchDR IncrementalPCA", gpu.torchdr_incremental, slow=True)
    exact = Entry("TorchDR ExactIncrementalPCA", gpu.torchdr_exact)
    copy, cpus = Entry("decode and copy", gpu.decode_and_copy), Entry("on the CPUs", ours.fit)
    lowrank, fit = Entry("torch.pca_lowrank", gpu.pca_lowrank), Entry(OURS, gpu.fit)
    products = Entry("float64 products", gpu.products)
    workloads = [
        Workload("stream", batches, [Entry(OURS, gpu.stream), products, exact, by_svd], [
            ACCURATE, faster(20, by_svd.name), faster(2, exact.name),
        ]),
        Workload("broad", BROAD, [fit, copy, cpus], [
            ACCURATE, time_within(1.25, copy.name), faster(3, cpus.name),
        ]),
        Workload("square", SQUARE, [fit, copy, lowrank], [ACCURATE, faster(2, lowrank.name)]),
    ]  # fmt: skip
    return [replace(each, name=f"gpu/{each.name}", by_default=False) for each in workloads]


def _small() -> list[Workload]:
    def case(rows: int, features: int) -> Case:
        return Case(Dataset(rows, features, (rows, features), "float64", layout="npy"), 8, "numpy")

    def duel(name: str, data: Case, call: partial, peer: small.Factory, factor: float) -> Workload:
        entries = [
            Entry(OURS, partial(call, make=ours.estimator)),
            Entry("scikit-learn", partial(call, make=peer)),
        ]
        return Workload(f"small/{name}", data, entries, [faster(factor, "scikit-learn")], False)

    streams = [
        duel(
            f"partial_fit-{rows}x{features}",
            case(rows * batches, features),
            partial(small.partial_fit, rows=rows),
            small.sklearn_incremental,
            10,
        )
        for rows, features, batches in ((1, 64, 2000), (32, 64, 1000), (256, 256, 100))
    ]
    start_ups = [
        Entry(name, partial(small.start_up, arguments=arguments), own_memory=False)
        for name, arguments in (
            (OURS, ("-m", "streampca", "--help")),
            ("import numpy", ("-c", "import numpy")),
        )
    ]
    one_row = partial(small.transform_row)
    return [
        *streams,
        duel("transform-1x64", case(2000, 64), one_row, small.sklearn_incremental, 5),
        Workload("small/help", case(1000, 50), start_ups, [time_within(2, "import numpy")], False),
    ]


WORKLOADS = [
    *_solvers(),
    *_spectra(),
    *_streams(),
    *_sources(),
    *_object_store(),
    *_jobs(),
    *_end_to_end(),
    *_many_cores(),
    *_gpu(),
    *_small(),
]
