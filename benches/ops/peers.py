#!/usr/bin/env python3
"""Times FlashInfer, vLLM and SGLang on the cases of the `ops` benchmark.

    pip install flashinfer-python vllm sglang      # or any of them
    benches/ops/peers.py sample/filtered/k50/v129280/b8 topk/large/k512/v131072/b64

It prints a line of JSON for each case, with every installed peer's time and the best of them.
`cargo bench --bench ops` runs it by itself, and the method is that benchmark's: the median replay
of a graph of 16 calls over 8 sets of inputs, in microseconds a call.
"""

import importlib.util
import json
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

try:
    import torch
except ImportError:
    sys.exit("the peers are not timed, because torch is not installed")

CALLS, INPUT_SETS, SAMPLES = 16, 8, 9
TEMPERATURE, TOP_P, LOGIT_SPREAD = 0.8, 0.9, 3.0
PAGE = 64
# A call this slow is far from the best peer, and is timed only once.
SLOW_US = 3000

Call = Callable[[torch.Tensor], Any]


@dataclass
class Case:
    """A name such as `sample/filtered/k50/v129280/b8/bf16`."""

    name: str

    def number(self, letter: str) -> int:
        found = re.search(rf"/{letter}(\d+)(/|$)", self.name)
        return int(found[1]) if found else 0

    def inputs(self, width: int, spread: float, dtype: torch.dtype) -> list[torch.Tensor]:
        dtype = torch.bfloat16 if self.name.endswith("/bf16") else dtype
        shape = (self.number("b"), width)
        return [(torch.randn(shape) * spread).to(dtype) for _ in range(INPUT_SETS)]

    def each_row(self, value: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.full((self.number("b"),), value, dtype=dtype)


def elapsed_us(work: Callable[[], Any]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # so that the timed one does not wait for the host
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) * 1000)


def time_us(call: Call, inputs: list[torch.Tensor]) -> float:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        once = elapsed_us(lambda: call(inputs[0]))
    if once > SLOW_US:
        return once
    with torch.cuda.graph(graph, stream=stream):
        for i in range(CALLS):
            call(inputs[i % INPUT_SETS])
    return statistics.median(elapsed_us(graph.replay) for _ in range(SAMPLES)) / CALLS


def flashinfer(case: Case) -> float | None:
    if not case.name.startswith("sample/"):
        return None
    from flashinfer import cake_sampling, sampling

    logits, k = case.inputs(case.number("v"), LOGIT_SPREAD, torch.float32), case.number("k")
    state = {"seed": torch.tensor([1]), "offset": torch.tensor([0])}
    if "/plain/" in case.name:
        # It takes no temperature, and is not charged for one.
        return time_us(lambda x: sampling.sampling_from_logits(x, **state), logits)

    def draw(x: torch.Tensor) -> Any:
        probabilities = sampling.softmax(x, temperature=TEMPERATURE)
        if not k:
            return sampling.top_p_sampling_from_probs(probabilities, TOP_P, **state)
        return cake_sampling.top_k_top_p_sampling_from_probs(
            probabilities, k, TOP_P, philox_seed=1, philox_offset=0
        )

    return time_us(draw, logits)


def vllm(case: Case) -> float | None:
    if not case.name.startswith("sample/"):
        return None
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    logits, rows = case.inputs(case.number("v"), LOGIT_SPREAD, torch.float32), case.number("b")
    slots, seeds = torch.arange(rows, dtype=torch.int32), torch.arange(rows)
    temperatures, positions = case.each_row(1, torch.float32), case.each_row(0, torch.int64)

    def draw(x: torch.Tensor) -> Any:
        return gumbel_sample(x, slots, temperatures, seeds, positions, False, False)

    # It is given logits that are already divided by the temperature.
    logits = [x / TEMPERATURE for x in logits]
    if "/plain/" in case.name:
        return time_us(draw, logits)

    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.to(torch.float32, copy=True)

    # Its filter works in place, so it gets a copy, and the time of that is taken off.
    k = case.each_row(case.number("k"), torch.int32) if case.number("k") else None
    p = case.each_row(TOP_P, torch.float32)
    total = time_us(lambda x: draw(apply_top_k_top_p_triton(copy(x), k, p)), logits)
    return total - time_us(copy, logits)


def sglang(case: Case) -> float | None:
    width, rows = case.number("v"), case.number("b")
    if case.name.startswith("argmax/"):
        from sglang.kernels.ops.sampling.argmax_jit import argmax

        return time_us(argmax, case.inputs(width, LOGIT_SPREAD, torch.float32))
    if case.name.startswith("topk/"):
        from sglang.kernels.ops.attention.dsv4 import topk

        lengths = case.each_row(width, torch.int32)
        out = torch.empty(rows, case.number("k"), dtype=torch.int32)
        plan = topk.plan_topk_v2(lengths)
        return time_us(
            lambda x: topk.topk_transform_paged_v2(x, lengths, None, out, PAGE, plan),
            case.inputs(width, 1, torch.float32),
        )
    if case.name.startswith("store/fp8/"):
        from sglang.kernels.ops.attention.dsv4 import compress

        words = torch.zeros(rows, 4, dtype=torch.int32)
        words[:, 0] = 8
        plan = compress.CompressorDecodePlan(4, words.view(torch.uint8))
        arguments = {
            "norm_weight": torch.ones(128, dtype=torch.bfloat16),
            "norm_eps": 1e-6,
            "freq_cis": torch.ones(16, 32, dtype=torch.complex64),
            "out_loc": torch.arange(rows),
            "kvcache": torch.zeros(rows // PAGE + 1, 132 * PAGE, dtype=torch.uint8),
            "page_size": PAGE,
        }
        return time_us(
            lambda x: compress.compress_norm_rope_store(x, plan, **arguments),
            case.inputs(128, 1, torch.bfloat16),
        )
    return None


def times(case: Case) -> Iterator[tuple[str, float]]:
    for peer in (flashinfer, vllm, sglang):
        if importlib.util.find_spec(peer.__name__) is None:
            continue
        try:
            if (us := peer(case)) is not None:
                yield peer.__name__, round(us, 3)
        except Exception as error:  # noqa: BLE001 - a peer that refuses a case has no time for it
            print(f"{peer.__name__} failed on {case.name}: {error}"[:300], file=sys.stderr)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    torch.set_default_device("cuda")
    for name in sys.argv[1:]:
        peers = dict(times(Case(name)))
        best = min(peers, key=peers.__getitem__, default=None)
        line = {"case": name, "baseline": best, "baseline_us": peers.get(best or ""), **peers}
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
