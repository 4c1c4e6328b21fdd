#!/usr/bin/env python3
"""Times one slice of candidates three ways: mmq-tune, Kernel Tuner, and edit, rebuild, measure.

It needs an NVIDIA GPU that reads the ampere table, `pip install kernel_tuner`, and a llama.cpp checkout whose
ggml-cuda is built in its `build` folder. It edits that checkout's table and puts it back. What each way builds
only once is not timed: llama.cpp for the other two, and the harness and the stock table for mmq-tune.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

WIDTHS = [16, 32, 64, 128]
# Threads, occupancy, I and stream-k.
SETTINGS = [(128, 2, 64, "false"), (128, 2, 64, "true"), (256, 2, 128, "false")]
MEASURE = Path(__file__).resolve().with_name("measure.cu")
TABLE = "ggml/src/ggml-cuda/mmq-config-ampere.cuh"
ROW = re.compile(r"CASE\(GGML_TYPE_Q4_K, *\d+, *\d+, *\d+, *(\d+),([^,]+,[^,]+), *\w+, *false\);")


def library_flags(tree: Path) -> list[str]:
    includes = [f"-I{tree}/ggml/{folder}" for folder in ["include", "src", "src/ggml-cuda"]]
    linking = [f"-L{tree}/build/bin", "-lggml-cuda", "-lggml-base", f"-Xlinker=-rpath,{tree}/build/bin,-Bsymbolic"]
    return ["-std=c++17", "-O3", "-DNDEBUG", "-cudart=shared", *includes, *linking]


def timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def with_mmq_tune(binary: str, tree: Path, arch: str, work: Path) -> float:
    flags = ["--llama-cpp", str(tree), "--arch", arch, "--types", "q4_K", "--levers", "table", "--no-grid"]
    flags += ["--shape", "m=4096,k=4096", "--shape", "m=14336,k=4096"]
    subprocess.run([binary, "build", "--harness", "--stock", "--ubatch", "8", *flags], check=True)
    flags += [f"--setting=nthreads={t},occupancy={o},I={i},stream_k={k}" for t, o, i, k in SETTINGS]
    command = [binary, "sweep", "--ubatch", ",".join(map(str, WIDTHS)), "--out", str(work / "run"), *flags]
    return timed(lambda: subprocess.run(command, check=True))


def with_kernel_tuner(tree: Path, arch: str, work: Path) -> float:
    import kernel_tuner  # type: ignore[import-not-found]

    # A copy of the kernels, with a table of the one candidate.
    shutil.copytree((tree / TABLE).parent, work, dirs_exist_ok=True)
    stock = (tree / TABLE).read_text()
    layout = ROW.findall(stock)[0][1]
    row = f"CASE(GGML_TYPE_Q4_K, TUNED_THREADS, TUNED_OCCUPANCY, TUNED_I, TUNED_J,{layout}, TUNED_STREAM_K, false);"
    start, end = stock.index("CASE("), stock.index(";", stock.rindex("CASE(")) + 1
    (work / Path(TABLE).name).write_text(stock[:start] + row + stock[end:])
    flags = [f"-I{work}", f"-arch={arch}", "-use_fast_math", "-extended-lambda", *library_flags(tree)]

    def tune() -> None:
        for threads, occupancy, i, stream_k in SETTINGS:
            space = {"TUNED_THREADS": [threads], "TUNED_OCCUPANCY": [occupancy], "TUNED_I": [i]}
            space |= {"TUNED_STREAM_K": [int(stream_k == "true")], "TUNED_J": WIDTHS}
            results, _ = kernel_tuner.tune_kernel(
                "measure", str(MEASURE), 1, [], space, lang="C", compiler="nvcc", compiler_options=flags, iterations=3
            )
            assert len(results) == len(WIDTHS) and all(result["time"] > 0 for result in results), results

    return timed(tune)


def with_setting(table: str, threads: int, occupancy: int, i: int, stream_k: str) -> str:
    def edit(row: re.Match[str]) -> str:
        edited = f"CASE(GGML_TYPE_Q4_K, {threads}, {occupancy}, {i}, {row[1]},{row[2]}, {stream_k}, false);"
        return edited if int(row[1]) in WIDTHS else row[0]

    return ROW.sub(edit, table)


def by_rebuilding(tree: Path, work: Path) -> float:
    subprocess.run(["nvcc", MEASURE, *library_flags(tree), "-o", work / "measure"], check=True)
    stock = (tree / TABLE).read_text()

    def loop() -> None:
        for setting in SETTINGS:
            (tree / TABLE).write_text(with_setting(stock, *setting))
            build = ["cmake", "--build", str(tree / "build"), "--target", "ggml-cuda", "--parallel"]
            subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
            subprocess.run([work / "measure", *map(str, WIDTHS)], check=True)

    try:
        return timed(loop)
    finally:
        (tree / TABLE).write_text(stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=lambda path: Path(path).resolve())
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--binary", default="mmq-tune")
    parser.add_argument("--only", choices=["mmq-tune", "kernel-tuner", "rebuild"], action="append")
    arguments = parser.parse_args()
    tree, arch = arguments.llama_cpp, arguments.arch
    ways: dict[str, Callable[[Path], float]] = {
        "mmq-tune": lambda work: with_mmq_tune(arguments.binary, tree, arch, work),
        "kernel-tuner": lambda work: with_kernel_tuner(tree, arch, work),
        "rebuild": lambda work: by_rebuilding(tree, work),
    }
    for name in arguments.only or ways:
        with tempfile.TemporaryDirectory() as work:
            print(f"{name}: {ways[name](Path(work)):.1f} s for {len(SETTINGS) * len(WIDTHS)} candidates", flush=True)


if __name__ == "__main__":
    main()
