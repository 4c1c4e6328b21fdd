#!/usr/bin/env python3
"""Times `mmq-tune optimize` as an owner of a small card runs it, and has each installed server answer.

It writes two models with random weights and Llama's tokenizer from the checkout, and holds most of the GPU's memory.
The first has experts that do not all fit. The second has a sliding window, and joins the first one's prefix.
Run it on an NVIDIA GPU, in an empty folder. What a stopped run has done is kept, so its time is then no first run's.
"""

import argparse
import ctypes
import json
import math
import random
import socket
import struct
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

U32, F32_VALUE, STRING, ARRAY = 4, 6, 8, 9
VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
F32, Q4_K = 0, 12
ALIGNMENT = 32
# At full strength, random attention would send all tokens to the same experts, and one flipped choice of expert would
# change a token's logits far more than a trained model's.
STRENGTHS = {"attn_norm": 0.02, "ffn_norm": 0.4}


@dataclass
class Model:
    name: str
    architecture: str
    numbers: dict[str, int]
    # The sizes of each tensor of a layer.
    layer: dict[str, list[int]]
    line: str


def attention(width: int, heads: int, key_heads: int, head: int) -> dict[str, list[int]]:
    keys = [width, key_heads * head]
    matrices = {"attn_q": [width, heads * head], "attn_k": keys, "attn_v": keys, "attn_output": [heads * head, width]}
    return matrices | {"attn_norm": [width], "attn_q_norm": [head], "attn_k_norm": [head], "ffn_norm": [width]}


def numbers(layers: int, width: int, heads: int, key_heads: int, head: int, feed_forward: int) -> dict[str, int]:
    sizes = {"block_count": layers, "embedding_length": width, "feed_forward_length": feed_forward}
    of_heads = {"head_count": heads, "head_count_kv": key_heads, "key_length": head, "value_length": head}
    return sizes | {"context_length": 131072} | {f"attention.{name}": value for name, value in of_heads.items()}


def models(layers: int) -> list[Model]:
    """The layers of Qwen3-30B-A3B, and of Gemma-3-4B."""
    experts = {"ffn_gate_exps": [2048, 768, 128], "ffn_up_exps": [2048, 768, 128], "ffn_down_exps": [768, 2048, 128]}
    routing = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    dense = {"ffn_gate": [2560, 10240], "ffn_up": [2560, 10240], "ffn_down": [10240, 2560]}
    return [
        Model(
            name="experts",
            architecture="qwen3moe",
            numbers=numbers(layers, 2048, 32, 4, 128, 6144) | routing,
            layer=attention(2048, 32, 4, 128) | experts | {"ffn_gate_inp": [2048, 128]},
            line="-c 65536 -ctk q8_0 -ctv q8_0 -np 4",
        ),
        Model(
            name="window",
            architecture="gemma3",
            numbers=numbers(layers, 2560, 8, 4, 256, 10240) | {"attention.sliding_window": 1024},
            layer=attention(2560, 8, 4, 256) | dense | {"post_attention_norm": [2560], "post_ffw_norm": [2560]},
            line="-c 131072",
        ),
    ]


def text(words: str) -> bytes:
    return struct.pack("<Q", len(words)) + words.encode()


def end_of_value(data: bytes, start: int, kind: int) -> int:
    if kind == STRING:
        return start + 8 + int(struct.unpack_from("<Q", data, start)[0])
    if kind != ARRAY:
        return start + VALUE_BYTES[kind]
    item_kind, count = struct.unpack_from("<IQ", data, start)
    end = start + 12
    for _ in range(count):
        end = end_of_value(data, end, item_kind)
    return end


def keys_of(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each key of a GGUF file, with the bytes of its kind and its value."""
    data, start = path.read_bytes(), 24
    for _ in range(struct.unpack_from("<Q", data, 16)[0]):
        middle = end_of_value(data, start, STRING)
        end = end_of_value(data, middle + 4, struct.unpack_from("<I", data, middle)[0])
        yield data[start + 8 : middle].decode(), data[middle:end]
        start = end


def content(name: str, shape: list[int], blocks: bytes) -> tuple[int, bytes]:
    """A tensor's type, and its weights. `blocks` are more than any matrix has."""
    count = math.prod(shape)
    if len(shape) == 1:
        return F32, struct.pack("<f", STRENGTHS.get(name.split(".")[-1], 1)) * count
    if "gate_inp" in name:
        return F32, struct.pack(f"<{count}f", *(random.gauss(0, 0.02) for _ in range(count)))
    size = count // 256 * 144
    start = random.randrange((len(blocks) - size) // 144) * 144
    return Q4_K, blocks[start : start + size]


def write(model: Model, path: Path, checkout: Path) -> None:
    random.seed(0)
    source = checkout / "models/ggml-vocab-llama-spm.gguf"
    keys = {name: value for name, value in keys_of(source) if name.startswith("tokenizer.")}
    vocabulary = struct.unpack_from("<Q", keys["tokenizer.ggml.tokens"], 8)[0]
    keys["general.architecture"] = struct.pack("<I", STRING) + text(model.architecture)
    keys[f"{model.architecture}.attention.layer_norm_rms_epsilon"] = struct.pack("<If", F32_VALUE, 1e-6)
    keys |= {f"{model.architecture}.{name}": struct.pack("<II", U32, value) for name, value in model.numbers.items()}

    width, layers = model.numbers["embedding_length"], range(model.numbers["block_count"])
    shapes = {"token_embd": [width, vocabulary], "output_norm": [width]}
    shapes |= {f"blk.{index}.{name}": shape for index in layers for name, shape in model.layer.items()}
    # These two scales centre the weights, and give them a deviation near 0.01.
    blocks = b"".join(struct.pack("<ee", 5e-5, 7.5 * 5e-5) + random.randbytes(140) for _ in range(1 << 21))
    tensors = [(name, shape, *content(name, shape, blocks)) for name, shape in shapes.items()]

    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
        file.writelines(text(name) + value for name, value in keys.items())
        offset = 0
        for name, shape, kind, weights in tensors:
            file.write(text(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset))
            offset += len(weights) + -len(weights) % ALIGNMENT
        for *_, weights in tensors:
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(weights)


def hold_all_but(free_gib: float) -> None:
    """Until this program ends."""
    cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert cuda.cuInit(0) == 0 and cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0 and cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(free.value - int(free_gib * 2**30))) == 0


def answer_of(script: Path) -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # Random weights need a grammar to give text.
    body = {"prompt": "Hello", "n_predict": 16, "grammar": "root ::= [a-z ]{400}"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([script, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(120):
                try:
                    return str(json.load(direct.open(request))["content"])
                except OSError:
                    time.sleep(0.5)
        finally:
            server.kill()
    raise SystemExit(f"{script} does not answer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", nargs="?", default="mmq-tune")
    parser.add_argument("--llama-cpp", metavar="DIR", type=Path, required=True, help="a whole checkout")
    parser.add_argument("--layers", type=int, default=8, help="of each model [default: 8]")
    parser.add_argument("--free", metavar="GIB", type=float, default=4.5, help="GPU memory left free [default: 4.5]")
    parser.add_argument("--only", choices=[model.name for model in models(0)], help="add just this model to the prefix")
    arguments = parser.parse_args()
    hold_all_but(arguments.free)
    for model in models(arguments.layers):
        if arguments.only not in (None, model.name):
            continue
        path = Path(f"{model.name}.gguf")
        if not path.exists():
            write(model, path, arguments.llama_cpp)
        places = ["--prefix", "prefix", "--cache", "cache", "--llama-cpp", arguments.llama_cpp]
        start = time.monotonic()
        subprocess.run([arguments.binary, "optimize", *places, "--", "-m", path, *model.line.split()], check=True)
        print(f"{model.name}: {time.monotonic() - start:.0f} s", flush=True)
        # A join replaces the build of the earlier model too.
        for script in sorted(Path("prefix").glob("start-*")):
            print(f"{script} answers: {answer_of(script)!r}", flush=True)


if __name__ == "__main__":
    main()
