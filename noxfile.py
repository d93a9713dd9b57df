"""The checks behind `./run test`. `./run test --list` shows them and `-s NAME` runs one.

The default sessions are the short tier, and those tagged `long` are the rest of what CI runs.

Third-party libraries are installed once, in the `libraries` session. Every other environment sees
them through a path file, and holds only the packages of ours that it is meant to have.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

import nox

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import requirements
from tools.packages import read_packages
from tools.requirements import name_of

nox.options.default_venv_backend = "virtualenv"
nox.options.allow_parallel = True

ROOT = Path(__file__).resolve().parent
PROJECTS = read_packages(ROOT)
# Sessions start in order, two at a time, so a long one must not come late.
LONGEST_FIRST = sorted(PROJECTS, key=lambda it: it != "ep-backends")
SUITES = [*LONGEST_FIRST, "integration"]
LIBRARIES = ROOT / ".nox/libraries"
REPORTS = ROOT / ".nox/reports"
OTHER_ARCHITECTURES = ["sm_100a", "sm_103a", "sm_120a"]
LONG_TIER = {"default": False, "tags": ["long"]}
# Everything builds with 13.0 except the CFT kernels, which need a newer compiler.
COMPILERS = {
    "13.0": {"nvcc": "13.0.88", "nvvm": "13.0.88", "runtime": "13.0.96", "cccl": "13.0.85"},
    "13.5": {"nvcc": "13.5.37", "nvvm": "13.5.79", "runtime": "13.5.76", "cccl": "13.3.5.0.6"},
}
# What `oldest` runs, so that CI stays within its time. `oldest_in_full` runs everything.
QUICK_TESTS = {
    "allreduce-fusion": ["test_allreduce_arguments.py"],
    "ep-backends": ["test_lifecycle.py", "test_two_sided_backend.py"],
    "moe-a2a": ["test_planning.py", "test_one_sided_ops.py::test_six_payloads_there_and_back"],
}
# What `lowest` runs: between them, these use every third-party library.
LOWEST_TESTS = [
    "packages/allreduce-fusion/tests/test_allreduce_commands.py",
    "packages/ep-backends/tests/test_hf.py::test_uneven_batches_above_capacity_give_the_unsharded_logits",
    "packages/ep-backends/tests/test_hf_weights.py",
    "packages/mnnvl-memory/tests/test_communicators.py::test_mpi",
    "packages/mnnvl-memory/tests/test_counters.py",
    "packages/mnnvl-memory/tests/test_doctor.py::test_local_ranks_prove_what_works_and_explain_the_rest",
    "packages/mnnvl-memory/tests/test_driver_setup.py",
    "packages/mnnvl-memory/tests/test_kernel_builder.py::test_eight_processes_on_an_empty_cache_compile_once",
]
EVERY_LIBRARY = """
import dataclasses, importlib.metadata, sys
for entry in importlib.metadata.entry_points(group="mnnvl_memory.kernels"):
    for library in entry.load()():
        architecture = sys.argv[1] if library.fits(sys.argv[1]) else library.architectures[0]
        {}
"""
BUILD_WITH_PTX = EVERY_LIBRARY.format("library.build(architecture, keep_ptx=True)")
# A library's first source has its bindings, and is the one that uses tvm-ffi.
BUILD_BINDINGS = EVERY_LIBRARY.format(
    "dataclasses.replace(library, sources=library.sources[:1]).build(architecture)"
)
# It reads the PTX that a build has left, so it runs in the sessions that build.
FENCE_TESTS = "tests-integration/test_memory_order.py"
ENGINES = {"vllm": "vllm==0.35.0", "sglang": "sglang==1.0.1"}
MEGATRON = "megatron-core==0.21.0"
NEWEST_FLASHINFER = "flashinfer-python==0.7.8"
# Compiled parts whose required releases pip did not find, even for SGLang alone.
UNAVAILABLE = {
    "sglang": {
        *("sgl-deep-ep", "sgl-deep-gemm", "sgl-deepseek-recipe", "sgl-fa3", "sgl-flash-mla"),
        *("sglang-kernel", "tml-renderers"),
    },
    "flashinfer_python": {"nccl-extensions"},
}


def with_siblings(package: str) -> set[str]:
    return requirements.with_siblings(PROJECTS, package)


def site_packages(environment: str | Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def cuda_home(version: str) -> Path:
    return ROOT / f".nox/nvcc-{version}/nvidia/cu13"


def compiler_wheels(version: str) -> list[str]:
    parts = COMPILERS[version]
    wheels = [f"nvidia-cuda-{part}=={parts[part]}" for part in ("nvcc", "runtime", "cccl")]
    return [*wheels, f"nvidia-nvvm=={parts['nvvm']}", f"nvidia-cuda-crt=={parts['nvvm']}"]


def install(session: nox.Session, packages: Iterable[str], released: Iterable[Path] = ()) -> None:
    """Install `packages` as wheels, so that files missing from a wheel are missed here too.

    A folder in `released` takes the place of the package of its name.
    """
    environment = session.virtualenv.location
    (site_packages(environment) / "libraries.pth").write_text(f"{site_packages(LIBRARIES)}\n")
    folders = {package: ROOT / "packages" / package for package in sorted(packages)}
    folders.update((folder.name, folder) for folder in released)
    session.install("--no-index", "--no-build-isolation", "--no-compile", *folders.values())
    # A build takes the first nvcc that is new enough, and looks in CUDA_HOME before PATH.
    path = [Path(environment, "bin"), cuda_home("13.5") / "bin", LIBRARIES / "bin"]
    session.env["PATH"] = os.pathsep.join([*map(str, path), os.environ["PATH"]])
    session.env["CUDA_HOME"] = str(cuda_home("13.0"))
    session.env["MNNVL_CACHE_DIR"] = str(ROOT / ".nox/kernel-cache")
    session.env["MPI4PY_LIBMPI"] = str(LIBRARIES / "lib")


def pytest(session: nox.Session, name: str, *arguments: str) -> None:
    report = f"--junitxml={REPORTS / name}.xml"
    session.run("python", "-m", "pytest", "-q", report, *arguments, *session.posargs)


def run_tool(session: nox.Session, tool: str, *arguments: str | Path) -> None:
    session.run(LIBRARIES / "bin" / tool, *arguments, external=True)


@nox.session(reuse_venv=True)
def libraries(session: nox.Session) -> None:
    """Install the third-party libraries that the other sessions share."""
    shutil.rmtree(REPORTS, ignore_errors=True)
    wanted = requirements.libraries_for_tests(ROOT, PROJECTS)
    session.install("--no-compile", "-c", "constraints.txt", *wanted)


@nox.session
def compilers(session: nox.Session) -> None:
    """Install nvcc from NVIDIA's wheels, whatever the system has."""
    if shutil.which("g++") is None:
        session.error("nvcc needs a C++ compiler: install g++")
    for version in COMPILERS:
        wheels = compiler_wheels(version)
        target = cuda_home(version).parents[1]
        stamp = target / "installed"
        if not stamp.exists() or stamp.read_text() != repr(wheels):
            shutil.rmtree(target, ignore_errors=True)
            session.install("--no-deps", "--target", str(target), *wheels)
            stamp.write_text(repr(wheels))


@nox.session(venv_backend="none", requires=["libraries"])
def lint(session: nox.Session) -> None:
    """Check style and formatting of Python and CUDA."""
    run_tool(session, "ruff", "check")
    run_tool(session, "ruff", "format", "--check")
    sources = [
        path.relative_to(ROOT)
        for folder in ("packages", "benchmarks", "tests-integration")
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".cu", ".cuh", ".cc", ".h")
    ]
    run_tool(session, "clang-format", "--dry-run", "--Werror", *sources)


def build_and_check_fences(session: nox.Session, architecture: str, *arguments: str) -> None:
    """A library that is not for `architecture` is built for the first that it is for."""
    session.run("python", "-c", BUILD_WITH_PTX, architecture)
    session.env["MNNVL_TEST_ARCHITECTURE"] = architecture
    pytest(session, f"fences-{architecture}", *arguments, FENCE_TESTS)


@nox.session(requires=["libraries", "compilers"])
def kernels(session: nox.Session) -> None:
    """Compile every kernel for SM90, and CFT for SM100, and check their fences. Needs no GPU."""
    install(session, PROJECTS)
    build_and_check_fences(session, "sm_90a", "-m", "not slow")


@nox.session(requires=["libraries", "compilers"])
@nox.parametrize("package", LONGEST_FIRST, ids=LONGEST_FIRST)
def tests(session: nox.Session, package: str) -> None:
    """Test one package, with only itself and the siblings it declares."""
    install(session, with_siblings(package))
    pytest(session, package, "-m", "not slow", f"packages/{package}/tests")


@nox.session(requires=["libraries", "compilers"])
def integration(session: nox.Session) -> None:
    """Test the packages together."""
    install(session, PROJECTS)
    pytest(session, "integration", "-m", "not slow", f"--ignore={FENCE_TESTS}", "tests-integration")


@nox.session(venv_backend="none", requires=["libraries"])
def types(session: nox.Session) -> None:
    """Check the packages' sources with strict mypy."""
    session.env["MYPYPATH"] = os.pathsep.join(f"packages/{name}/src" for name in PROJECTS)
    run_tool(session, "mypy", *(f"--package={name.replace('-', '_')}" for name in PROJECTS))
    run_tool(session, "mypy", *sorted(Path("tools").glob("*.py")))


@nox.session(venv_backend="none", requires=["libraries"])
def versions(session: nox.Session) -> None:
    """Check the APIs against their last releases, imports of siblings, and the gates themselves."""
    run_tool(session, "python", "-m", "tools", "check")
    report = f"--junitxml={REPORTS}/versions.xml"
    run_tool(session, "python", "-m", "pytest", "-q", "--override-ini=addopts=", report, "tools")


@nox.session(requires=["libraries", "compilers"], **LONG_TIER)
@nox.parametrize("suite", SUITES, ids=SUITES)
def slow(session: nox.Session, suite: str) -> None:
    """Run the tests that `tests` and `integration` leave out: those marked slow."""
    is_package = suite in PROJECTS
    install(session, with_siblings(suite) if is_package else PROJECTS)
    folder = f"packages/{suite}/tests" if is_package else "tests-integration"
    pytest(session, f"slow-{suite}", "-m", "slow", f"--ignore={FENCE_TESTS}", folder)


@nox.session(requires=["libraries", "compilers"], **LONG_TIER)
@nox.parametrize("architecture", OTHER_ARCHITECTURES, ids=OTHER_ARCHITECTURES)
def other_kernels(session: nox.Session, architecture: str) -> None:
    """Compile every kernel for one of the later architectures."""
    install(session, PROJECTS)
    if architecture == "sm_100a":  # One Blackwell target stands for all.
        build_and_check_fences(session, architecture)
    else:
        session.run("mnnvl-memory", "build", "--strict", f"--arch={architecture}")


def install_with_oldest_siblings(session: nox.Session, package: str, *, required: bool) -> None:
    """Skips the session if that would repeat `tests`, or if the clone lacks those releases."""
    with tempfile.TemporaryDirectory() as folder:
        command = (LIBRARIES / "bin/python", "-m", "tools", "oldest", package, folder)
        siblings = json.loads(str(session.run(*command, external=True, silent=True, stderr=None)))
        if missing := ", ".join(siblings["missing"]):
            end = session.error if required else session.skip
            end(f"NOT TESTED: this clone lacks {missing}; try git fetch --unshallow")
        if not siblings["differing"]:
            session.skip("the oldest siblings are the checkout's, which `tests` covers")
        session.log(f"Testing against {', '.join(siblings['differing'])}")
        install(session, with_siblings(package), Path(folder).iterdir())


@nox.session(requires=["libraries", "compilers"], **LONG_TIER)
@nox.parametrize("package", list(QUICK_TESTS), ids=list(QUICK_TESTS))
def oldest(session: nox.Session, package: str) -> None:
    """Run a package's quick tests against the oldest sibling releases that it allows."""
    install_with_oldest_siblings(session, package, required=False)
    files = (f"packages/{package}/tests/{name}" for name in QUICK_TESTS[package])
    pytest(session, f"oldest-{package}", *files)


@nox.session(requires=["libraries", "compilers"], default=False)
@nox.parametrize("package", list(QUICK_TESTS), ids=list(QUICK_TESTS))
def oldest_in_full(session: nox.Session, package: str) -> None:
    """As `oldest`, with all of the package's tests. Run it before a release."""
    install_with_oldest_siblings(session, package, required=True)
    session.run("mnnvl-memory", "build", "--strict", "--arch=sm_100a")
    pytest(session, f"oldest-{package}", f"packages/{package}/tests")


@nox.session(requires=["libraries", "compilers"], **LONG_TIER)
def lowest(session: nox.Session) -> None:
    """Run quick tests on the lowest version of each third-party range but torch's."""
    install(session, PROJECTS)
    pins = requirements.lowest_versions(PROJECTS)
    del pins["torch"]
    for name in map(name_of, PROJECTS["mnnvl-memory"].extras["cuda"]):
        if pins.pop(name) not in compiler_wheels("13.0"):
            session.error(f"`kernels` does not compile with the lowest {name}")
    session.install("--no-compile", *pins.values())
    session.run("python", "-c", BUILD_BINDINGS, "sm_100a")
    # The shared libraries announce pytest plugins that the older ones in front of them lack.
    session.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    pytest(session, "lowest", "-p", "pytest_timeout", *LOWEST_TESTS)


@nox.session(requires=["libraries", "compilers"], default=False)
def fuzz(session: nox.Session) -> None:
    """Drive backends through a thousand random sequences of calls, and kill a layer's ranks."""
    install(session, PROJECTS)
    for name, default in {"MNNVL_TEST_SEQUENCES": "1000", "MNNVL_TEST_KILLS": "20"}.items():
        session.env[name] = os.environ.get(name, default)
    kills = "packages/ep-backends/tests/test_layer_recovery.py"
    sequences = (f"tests-integration/test_random_{it}.py" for it in ("lives", "layers"))
    pytest(session, "fuzz", "--timeout=7200", *sequences, kills)


@nox.session(requires=["libraries", "compilers"], default=False)
def mutations(session: nox.Session) -> None:
    """Delete or weaken each fence in turn, and show which guard fails."""
    install(session, PROJECTS)
    session.run("python", "tests-integration/mutate_fences.py", *session.posargs)


@nox.session(requires=["libraries", "compilers"], default=False)
def two_hosts(session: nox.Session) -> None:
    """Run jobs on two network namespaces, count the bytes on their link, and cut it. Needs root."""
    if shutil.which("ip") is None:
        session.error("it needs `ip`: install iproute2")
    install(session, PROJECTS)
    session.env["MNNVL_TEST_NAMESPACES"] = "1"
    pytest(session, "two-hosts", "--log-cli-level=INFO", "tests-integration/test_two_hosts.py")


@nox.session(requires=["libraries", "compilers"], default=False)
def granite(session: nox.Session) -> None:
    """Download a real MoE model (2.7 GB) and check its tokens and memory when sharded."""
    install(session, with_siblings("ep-backends"))
    session.env["MNNVL_TEST_DOWNLOADS"] = "1"
    tests = (f"packages/ep-backends/tests/test_{it}_granite.py" for it in ("hf", "layer"))
    pytest(session, "granite", *tests)


@nox.session(requires=["libraries", "compilers"], default=False)
def prometheus(session: nox.Session) -> None:
    """Have a real Prometheus server scrape a job, and evaluate the manual's rules and query."""
    if (server := shutil.which("prometheus")) is None:
        session.error("install prometheus, from Debian or conda-forge, and put it on PATH")
    install(session, PROJECTS)
    session.env["MNNVL_TEST_PROMETHEUS"] = server
    pytest(session, "prometheus", "tests-integration/test_slow_rank.py", "-k", "prometheus")


@nox.session(requires=["libraries", "compilers"], default=False)
def triton_gemm(session: nox.Session) -> None:
    """Compile the experts' Triton GEMM for SM100 and SM120. Needs no GPU."""
    install(session, with_siblings("moe-a2a"))
    session.install("--no-compile", "-c", "constraints.txt", "triton")
    pytest(session, "triton_gemm", "packages/moe-a2a/tests/test_triton_gemm.py")


def install_beside(session: nox.Session, engine: str, *options: str) -> None:
    """Have pip resolve `engine` and our packages with all their extras together, as users do.

    A package with an unavailable part is installed alone, and its other requirements are resolved.
    """

    def requirements_of(incomplete: str) -> list[str]:
        parts = UNAVAILABLE[name_of(incomplete)]
        session.warn(f"NOT TESTED: {', '.join(sorted(parts))}, which {incomplete} requires")
        dry = ("--dry-run", "--no-deps", "--ignore-installed", "--quiet", "--report=-", incomplete)
        report = session.run_install("pip", "install", *dry, silent=True, stderr=None)
        return json.loads(str(report))["install"][0]["metadata"]["requires_dist"]

    ours = [f"./packages/{name}[{','.join(it.extras)}]" for name, it in PROJECTS.items()]
    wanted, alone = requirements.split_off_incomplete(
        [ENGINES[engine]], UNAVAILABLE, requirements_of
    )
    wanted += [it.removesuffix("[]") for it in ours]
    session.install(*options, *wanted)
    if alone:
        session.install(*options, "--no-deps", *alone)


@nox.session(default=False)
@nox.parametrize("engine", list(ENGINES), ids=list(ENGINES))
def resolves(session: nox.Session, engine: str) -> None:
    """Resolve every package and extra beside an engine with all its dependencies: a dry run."""
    install_beside(session, engine, "--dry-run")


def install_engine(session: nox.Session, engine: str) -> None:
    install_beside(session, engine, "--no-compile")
    session.install("--no-compile", "-c", "constraints.txt", "pytest", "pytest-timeout")


@nox.session(default=False)
@nox.parametrize("engine", [*ENGINES, "megatron"], ids=[*ENGINES, "megatron"])
def engines(session: nox.Session, engine: str) -> None:
    """Install an engine (10 GB), and drive its own classes through the plugins on CPU ranks."""
    if engine == "megatron":  # One of its files is all that runs, and any of our Pythons reads it.
        session.install("--no-compile", "--no-deps", "--ignore-requires-python", MEGATRON)
        packages = (f"./packages/{it}" for it in with_siblings("ep-backends"))
        session.install(
            "--no-compile", "-c", "constraints.txt", "pytest", "pytest-timeout", *packages
        )
        pytest(session, "engines-megatron", "tests-engines/test_megatron.py")
        return
    install_engine(session, engine)
    topics = ["flashinfer", engine, f"{engine}_deep_ep"]
    if engine == "vllm":
        topics.append("vllm_mega_layer")
    files = (f"tests-engines/test_{it}.py" for it in topics)
    pytest(session, f"engines-{engine}", "--timeout=900", *files)
    if engine == "sglang":
        session.install("--no-deps", "--no-compile", NEWEST_FLASHINFER)
        pytest(session, "engines-flashinfer", "tests-engines/test_flashinfer.py")


@nox.session(default=False)
def vllm_on_gpus(session: nox.Session) -> None:
    """Install vLLM (10 GB), and run a small MoE model in it on our kernels. It needs two GPUs."""
    install_engine(session, "vllm")
    pytest(session, "vllm-on-gpus", "-m", "gpu", "tests-engines/test_vllm_gpu.py")


@nox.session(default=False)
def vllm_on_one_gpu(session: nox.Session) -> None:
    """The same on one GPU, with stand-ins for NCCL and for vLLM's compiled operators."""
    stand_ins, engine = ROOT / "tests-engines/stand_ins", Path(session.create_tmp()).resolve()
    packages = (f"./packages/{it}" for it in with_siblings("ep-backends") | {"allreduce-fusion"})
    session.install("--no-compile", "-r", stand_ins / "requirements.txt", *packages)
    session.run("python", stand_ins / "prepare.py", engine)
    session.env["PYTHONPATH"] = os.pathsep.join(map(str, (stand_ins, engine)))
    pytest(session, "vllm-on-one-gpu", "-m", "gpu", "tests-engines/test_vllm_gpu.py")


def build_wheels(session: nox.Session, folder: Path) -> dict[str, Path]:
    """Build each package's sdist and, from that, its wheel. No source may get lost on the way."""
    wheels = {}
    for package in PROJECTS:
        session.run("python", "-m", "build", "-o", folder, f"packages/{package}", silent=True)
        (wheels[package],) = folder.glob(f"{package.replace('-', '_')}-*.whl")
        with ZipFile(wheels[package]) as wheel:
            held = {re.sub(r".*\.dist-info/", "", name) for name in wheel.namelist()}
        listing = ("git", "-C", f"packages/{package}/src", "ls-files")
        sources = str(session.run(*listing, external=True, silent=True)).split()
        if missing := {*sources, "licenses/LICENSE"} - held:
            session.error(f"{wheels[package].name} lacks {sorted(missing)}")
    return wheels


@nox.session(default=False)
@nox.parametrize("source", ["wheels", "git"], ids=["wheels", "git"])
def installs(session: nox.Session, source: str) -> None:
    """Install as a user does, into an empty environment, and run the demos from another folder."""
    session.env["PYTHONPATH"] = session.env["PYTHONDONTWRITEBYTECODE"] = None
    pip = ("--no-compile", "-c", ROOT / "constraints.txt")
    with tempfile.TemporaryDirectory() as folder:
        if source == "wheels":
            session.install(*pip, "build")
            wheels = build_wheels(session, Path(folder, "dist"))
        with session.chdir(folder):
            if source == "wheels":
                session.install(*pip, *(wheels[it] for it in with_siblings("allreduce-fusion")))
                session.run("allreduce-fusion", "demo")  # Without the MoE packages.
                session.install(*pip, *wheels.values())
            else:
                # A cached wheel of the meta-package would point into a clone that is gone.
                session.install(*pip, "--no-cache-dir", f"git+{ROOT.as_uri()}")
                session.run("allreduce-fusion", "demo")
            session.run("ep-backends", "demo")


@nox.session(venv_backend="none", allow_parallel=False, tags=["long"])
def summary(session: nox.Session) -> None:
    """Add up the test results. It starts when every other session has ended."""
    outcomes = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    counts = {
        report.stem: Counter(
            next((outcomes[it.tag] for it in case if it.tag in outcomes), "passed")
            for case in ElementTree.parse(report).iter("testcase")
        )
        for report in sorted(REPORTS.glob("*.xml"))
    }
    counts["total"] = sum(counts.values(), Counter())
    for name, count in counts.items():
        line = ", ".join(f"{count[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
        print(f"{name:>24}: {line}")  # noqa: T201
    if counts["total"]["failed"] or not counts["total"]["passed"]:
        session.error("tests failed, or none ran")
