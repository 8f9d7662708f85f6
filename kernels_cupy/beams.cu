// Beam search's choice of candidates.
#include "warp.cuh"

// `tokens` and `logprobs` hold each beam's best `width` continuations.
struct Beams {
  const int* bounds;  // group g is the beams from bounds[g] up to bounds[g + 1]
  const float* scores;
  const int* tokens;
  const float* logprobs;
  i64 width;
};

// A block a group. Its line of `scores` gets the best `keep` sums, and that of `picks` their
// indices in `tokens`, or -1 past the last finite one. A candidate's place is the number that beat
// it.
extern "C" __global__ void select_candidates(Beams beams, i64 keep, float* scores, int* picks) {
  const float masked = __int_as_float(0xFF800000);
  int width = beams.width, low = beams.bounds[blockIdx.x], high = beams.bounds[blockIdx.x + 1];
  scores += blockIdx.x * keep, picks += blockIdx.x * keep;
  for (int i = threadIdx.x; i < keep; i += blockDim.x) scores[i] = masked, picks[i] = -1;
  __syncthreads();
  for (int i = low * width + threadIdx.x; i < high * width; i += blockDim.x) {
    int beam = i / width, token = beams.tokens[i], place = 0;
    float score = beams.scores[beam] + beams.logprobs[i];
    if (!(score > masked)) continue;
    for (int other = low; other < high && place < keep; ++other)
      for (int j = other * width; j < (other + 1) * width; ++j) {
        float rival = beams.scores[other] + beams.logprobs[j];
        bool wins_tie = other < beam || (other == beam && beams.tokens[j] < token);
        place += rival > score || (rival == score && wins_tie);
      }
    if (place < keep) scores[place] = score, picks[place] = i;
  }
}
