"""Times llama.cpp on a Llama of the given sizes, with random 16-bit weights.

It prints nothing unless llama-bench is on PATH, and then needs the gguf package. A line with a
prompt of 0 has the microseconds of one decode step; any other has those of a whole prompt.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median


def write_model(path: Path, sizes: list[int]) -> None:
    import gguf
    import numpy as np

    vocabulary, width, feed_forward, layers, heads, key_value_heads = sizes
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(feed_forward)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_value_heads)
    writer.add_layer_norm_rms_eps(1e-5)

    block = np.random.default_rng(0).uniform(-0.035, 0.035, 8_388_593).astype(np.float16)
    noise = np.resize(block, max(vocabulary, feed_forward) * width)
    key_width = width // heads * key_value_heads
    per_layer = {
        "attn_q": (width, width),
        "attn_k": (key_width, width),
        "attn_v": (key_width, width),
        "attn_output": (width, width),
        "ffn_gate": (feed_forward, width),
        "ffn_up": (feed_forward, width),
        "ffn_down": (width, feed_forward),
    }
    matrices = {"token_embd": (vocabulary, width), "output": (vocabulary, width)}
    norms = ["output_norm"]
    for layer in range(layers):
        matrices |= {f"blk.{layer}.{name}": shape for name, shape in per_layer.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name, (rows, columns) in matrices.items():
        writer.add_tensor(f"{name}.weight", noise[: rows * columns].reshape(rows, columns))
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    if not shutil.which("llama-bench"):
        return
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        write_model(model, [int(size) for size in sys.argv[1:]])
        options = "-ngl 99 -fa 1 -p 32,512,4096 -n 128 -r 3 -o json".split()
        results = json.loads(subprocess.check_output(["llama-bench", "-m", str(model), *options]))
    for result in results:
        us = median(result["samples_ns"]) / 1e3 / max(result["n_gen"], 1)
        print(json.dumps({"prompt": result["n_prompt"], "us": us}))


if __name__ == "__main__":
    main()
