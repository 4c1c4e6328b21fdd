#!/usr/bin/env python3
"""Times mmq-tune.

speed.py model      one Q4_K_M model from an empty cache; needs an NVIDIA GPU, and an empty folder to run in
speed.py default    the default sweep from an empty cache; likewise
speed.py offline    emit, plan and the search against --exhaustive; run it in the repository
"""

import argparse
import csv
import json
import math
import os
import struct
import subprocess
import tempfile
import time
from pathlib import Path


def mib(pid: int | str, field: str) -> int:
    try:
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) // 1024
    except (OSError, IndexError):
        return 0


def sweep(binary: str, out: str, flags: list[str], cache: Path) -> None:
    assert not cache.exists() and not Path(out).exists(), f"remove {cache} and {out} first"
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop=2"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watch:
        start, tuner, both = time.monotonic(), 0, 0
        workers: dict[str, int] = {}
        process = subprocess.Popen([binary, "sweep", *flags], env={**os.environ, "MMQ_TUNE_CACHE": str(cache)})
        while process.poll() is None:
            search = ["pgrep", "-P", str(process.pid), "-f", " worker$"]
            pids = subprocess.run(search, capture_output=True, text=True, check=False).stdout.split()
            tuner = max(tuner, mib(process.pid, "VmHWM"))
            both = max(both, sum(mib(pid, "VmRSS") for pid in [str(process.pid), *pids]))
            workers |= {pid: max(workers.get(pid, 0), mib(pid, "VmHWM")) for pid in pids}
            time.sleep(0.5)
        seconds = time.monotonic() - start
        watch.terminate()
        gpu = max(map(int, watch.communicate()[0].split()), default=0)
    print(f"exit {process.returncode} after {seconds:.0f} s and {len(workers)} workers")
    print(f"peak MiB: tuner {tuner}, worker {max(workers.values(), default=0)}, both at once {both}, GPU {gpu}")


def timed(name: str, command: list[str | Path]) -> None:
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    print(f"{name}: {time.monotonic() - start:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB")


def write_large_gguf(path: Path) -> None:
    """A sparse file of 100 GB, with the header of a MoE model of that size."""

    def text(words: str) -> bytes:
        return struct.pack("<Q", len(words)) + words.encode()

    shapes = {"attn_q": [4096, 8192], "attn_k": [4096, 512], "attn_v": [4096, 512], "attn_output": [8192, 4096]}
    shapes |= {"ffn_gate_exps": [4096, 1536, 128], "ffn_up_exps": [4096, 1536, 128], "ffn_down_exps": [1536, 4096, 128]}
    tensors = [(f"blk.{layer}.{name}.weight", shape) for layer in range(72) for name, shape in shapes.items()]
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 3))
        file.write(text("qwen3moe.expert_used_count") + struct.pack("<II", 4, 8))
        for key in ["tokens", "merges"]:
            file.write(text(f"tokenizer.ggml.{key}") + struct.pack("<IIQ", 9, 8, 250_000))
            file.writelines(text(f"token{index}") for index in range(250_000))
        offset = 0
        for name, shape in tensors:
            file.write(text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 12, offset))
            offset += math.prod(shape) // 256 * 144
        file.truncate(100 * 10**9)


def replay(binary: str, out: Path, flags: list[str]) -> None:
    recording = "tests/fixtures/h100-exhaustive.jsonl.zst"
    command = [binary, "sweep", "--replay", recording, "--types", "q4_K,q6_K,q8_0", "--out", str(out), *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with (out / "results.csv").open() as results, (out / "run.jsonl").open() as journal:
        gains = [math.log(float(row["speedup"])) for row in csv.DictReader(results)]
        batches = [record for record in map(json.loads, journal) if "at" in record]
    timings = sum(max(len(batch["ns"]) - 1, 1) for batch in batches if batch["ns"])
    # A sample repeats a short operation until it fills its span.
    spans = [(500e3 if batch.get("stage") == "confirm" else 150e3, batch["ns"].values()) for batch in batches]
    seconds = sum(max(ns, span) for span, candidates in spans for samples in candidates for ns in samples) / 1e9
    speedup = math.exp(sum(gains) / len(gains))
    print(f"replay {flags}: {speedup:.3f}x over {len(gains)} points; {timings} timings, {seconds:.0f} s of samples")


def offline(binary: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work, run = Path(folder), Path(folder, "emitted")
        timed("emit, 25 types", [binary, "emit", "tests/fixtures/run-d09c09b/run.jsonl.zst", "--out", run])
        lines = (run / "run.jsonl").read_text().splitlines(keepends=True)
        with (work / "tenfold.jsonl").open("w") as tenfold:
            tenfold.writelines(line * (10 if line.startswith('{"at"') else 1) for line in lines)
        del lines
        timed("emit, ten times the journal", [binary, "emit", work / "tenfold.jsonl", "--out", work / "tenfold"])
        write_large_gguf(work / "large.gguf")
        timed("plan, 100 GB GGUF", [binary, "plan", "--arch", "sm_90", "--model", work / "large.gguf"])
        replay(binary, work / "default", [])
        replay(binary, work / "exhaustive", ["--exhaustive"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["model", "default", "offline"])
    parser.add_argument("binary", nargs="?", default="mmq-tune")
    parser.add_argument("--llama-cpp", metavar="DIR", help="the tree to sweep [default: the bundled sources]")
    arguments = parser.parse_args()
    tree = ["--llama-cpp", arguments.llama_cpp] if arguments.llama_cpp else []
    if arguments.job == "offline":
        offline(arguments.binary)
    elif arguments.job == "model":
        flags = [*tree, "--model", "Qwen3-30B-A3B", "--types", "Q4_K_M", "--out", "model-run"]
        sweep(arguments.binary, "model-run", flags, Path("model-cache"))
    else:
        sweep(arguments.binary, "generated", tree, Path("default-cache"))


if __name__ == "__main__":
    main()
