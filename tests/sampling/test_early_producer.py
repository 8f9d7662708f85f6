"""The sampler may start while the kernel before it runs, and must still see all that it writes."""

import numpy as np
import pytest

import testbed
from tests.support.sampling import assert_same_bits, mixed_step

torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

# It lets the next kernel start, and writes only a millisecond later.
LATE_COPY = r"""
extern "C" __global__ void late_copy(const long long* copies, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (long long start = clock64(); clock64() - start < 2000000;) {}
  for (const long long* copy = copies; copy < copies + 3 * count; copy += 3)
    for (long long i = threadIdx.x; i < copy[2]; i += blockDim.x)
      ((char*)copy[0])[i] = ((const char*)copy[1])[i];
}
"""
BARE = "logits", "seed", "position", "temperature", "top_k", "top_p", "min_p"


def device_inputs(rng, rows, vocab, dtype, features):
    step = mixed_step(rng, rows, 1, vocab)
    step = {name: x for name, x in step.items() if isinstance(x, np.ndarray) and len(x) == rows}
    if features != "drafts":
        step = {name: x for name, x in step.items() if not name.startswith("draft")}
        step |= {name: step[name][:, 0] for name in ("logits", "allowed_bitmask")}
    if features == "bare":
        step = {name: step[name] for name in BARE}
    step.pop("min_tokens", None)
    step["indices"] = rng.permutation(rows)
    inputs = {name: torch.tensor(x).cuda().contiguous() for name, x in step.items()}
    return inputs | {"logits": inputs["logits"].to(getattr(torch, dtype))}


@pytest.mark.parametrize(
    ("dtype", "vocab", "rows", "features"),
    [
        ("float16", 8192, 8, "bare"),
        ("float32", 50_257, 8, "bare"),
        ("float32", 8192, 140, "edits"),
        ("float32", 8192, 8, "drafts"),
    ],
)
def test_no_input_is_read_before_it_is_written(gpu_backend, rng, dtype, vocab, rows, features):
    stale, fresh = (device_inputs(rng, rows, vocab, dtype, features) for _ in range(2))
    call = testbed.verify if features == "drafts" else testbed.sample
    options = {} if features == "bare" else {"logprobs": "raw", "top_logprobs": 2}
    expected = call(**fresh, **options, backend="cpu")
    before = call(**stale, **options, backend=gpu_backend)  # which also compiles the kernels
    assert not torch.equal(before.tokens, expected.tokens)

    copies = [(stale[name].data_ptr(), x.data_ptr(), x.nbytes) for name, x in fresh.items()]
    arguments = cupy.asarray(copies, np.int64), np.int32(len(copies))
    late_copy = cupy.RawKernel(LATE_COPY, "late_copy")
    late_copy.compile()
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), cupy.cuda.ExternalStream(stream.cuda_stream):
        call(**stale, **options, backend=gpu_backend)  # so that this stream's memory is at hand
        torch.cuda._sleep(20_000_000)  # until both launches are queued
        late_copy((1,), (1024,), arguments)
        result = call(**stale, **options, backend=gpu_backend)
    stream.synchronize()
    on_host = [[x if x is None else x.cpu().numpy() for x in each] for each in (result, expected)]
    assert_same_bits(*(type(result)(*fields) for fields in on_host))
