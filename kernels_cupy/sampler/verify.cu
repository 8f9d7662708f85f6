// Judges each request's drafts, after `sample` has drawn at every place and weighed the drafts'
// rows. One warp does that. With draft logits, a cluster then draws from the residual max(p - q,
// 0).
#include "scan.cuh"

struct Drafts {
  Matrix tokens;
  Logits logits;  // no address: the drafts are compared with the draws
  i64 format;     // of those logits, as in a `Column`
  i64 aligned;    // as ALIGNED says of the target's
  const Kept* kept;
};

struct Verified {
  int *tokens, *count;
  bool* ok;
};

constexpr u32 ACCEPTANCE_ROUND = 1u << 31;

// A token's probability times 2^60, under the target and under the drafter, at one place.
struct Distributions {
  Row row;
  Column draft;  // the drafter's logits, by token
  bool packed;
  Scale scale, draft_scale;
  u64 cutoff;
  float share, draft_share;

  DEVICE Distributions(const Row& row, const Drafts& drafts, const Output& at, const Scale& heat,
                       const Kept& target, const Kept& drafted)
      : row(row),
        draft{drafts.logits.address_of(at), drafts.format | drafts.logits.item_stride << 8},
        packed(drafts.aligned),
        scale(heat.beside(value_of(target.best_key))),
        draft_scale(heat.beside(value_of(drafted.best_key))),
        cutoff(target.cutoff),
        share(0x1p60 / double(target.total)),
        draft_share(0x1p60 / double(drafted.total)) {}

  DEVICE float kept(float x, int token) const { return rank_of(x, token) >= cutoff ? x : masked(); }
  DEVICE float p(float kept_logit) const {
    float weight = scale.real_weight(kept_logit);
    return weight >= 1 ? weight * share : 0;
  }
  DEVICE float q(float x) const {
    float weight = draft_scale.real_weight(as_logit(x));
    return weight >= 1 ? weight * draft_share : 0;
  }

  DEVICE void read_drafted(float (&x)[PACK], int first) const {
    if (!packed) {
#pragma unroll
      for (int i = 0; i < PACK; i++) x[i] = draft.real_at(min(first + i, row.vocab - 1));
      return;
    }
    __align__(16) u32 words[PACK];
    *(uint4*)words = load<uint4>(draft.address_of(first));
    if ((draft.format & Column::SIZE) == 4) {
      *(uint4*)(words + 4) = load<uint4>(draft.address_of(first + 4));
#pragma unroll
      for (int i = 0; i < PACK; i++) x[i] = __uint_as_float(words[i]);
    } else if (draft.format & Column::BFLOAT) {
#pragma unroll
      for (int i = 0; i < PACK; i++) x[i] = __uint_as_float(words[i / 2] >> i % 2 * 16 << 16);
    } else {
#pragma unroll
      for (int i = 0; i < PACK; i++) x[i] = from_float16(words[i / 2] >> i % 2 * 16);
    }
  }

  // Turns the pack at `first` into the running sum of its residual. Returns the pack's mass.
  DEVICE u64 weigh_residual(float (&x)[PACK], int first) const {
    if (first >= row.vocab) return 0;
    if (cutoff) {
      if (key_of(pack_max(x)) < cutoff >> TOKEN_BITS) return 0;
#pragma unroll
      for (int i = 0; i < PACK; i++) x[i] = kept(x[i], first + i);
    }
    float drafted[PACK], sum = 0;
    read_drafted(drafted, first);
#pragma unroll
    for (int i = 0; i < PACK; i++) x[i] = sum += fmaxf(p(x[i]) - q(drafted[i]), 0);
    return u64(sum);
  }
};

// The token, in the first block; -1 if the residual has no mass.
DEVICE int draw_from_residual(Distributions d) {
  Summaries s(d.row.vocab);
  FOR_EACH_OWN_TILE (tile, s) {
    int ahead = tile * TILE + lane_id() * GROUP;
    if (!d.cutoff && ahead < d.row.vocab) prefetch(d.draft.address_of(ahead));
    Packs x;
    d.row.read(x, InTile{tile});
    u64 mass = 0;
#pragma unroll
    for (int p = 0; p < 4; p++) mass += d.weigh_residual(x[p], InTile{tile}(p));
    mass = warp_sum(mass);
    if (lane_id() == 0) s.found[tile] = {mass};
  }
  collect(s.own_start, s.own_end, s.tiles, {s.found, sizeof(Finding)});
  cluster_release();
  int token = -1;
  if (block_in_cluster() == 0) {
    RunningSum<u64, MAX_TILES> tiles([&](int i) { return i < s.tiles ? s.found[i].mass : 0; });
    u64 target = __umul64hi(workspace().uniform, tiles.total);
    if (tiles.total) {
      Crossing tile = tiles.exceeds(target);
      float* sums = (float*)workspace().candidates;  // running, within each pack
      RunningSum<u64, TILE / PACK> packs([&](int pack) {
        int first = tile.index * TILE + pack * PACK;
        if (first < d.row.vocab) prefetch(d.draft.address_of(first));
        float x[1][PACK];
        d.row.read(x, [&](int) { return first; });
        u64 mass = d.weigh_residual(x[0], first);
#pragma unroll
        for (int i = 0; i < PACK; i++) sums[pack * PACK + i] = x[0][i];
        return mass;
      });
      Crossing pack = packs.exceeds(target -= tile.before);
      bool passed = u64(sums[pack.index * PACK + lane_id() % PACK]) <= target - pack.before;
      token = tile.index * TILE + pack.index * PACK + __popc(warp_ballot(passed) & 0xff);
    }
  }
  cluster_reclaim();
  return token;
}

// The first of the places up to `last` of which `is_so` holds, or else `last`.
template <class IsSo>
DEVICE int first_place(int last, IsSo is_so) {
#pragma unroll 1
  for (int first = 0; first < last; first += WARP)
    if (u32 found = warp_ballot(first + lane_id() < last && is_so(first + lane_id())))
      return first + __ffs(found) - 1;
  return last;
}

// `drawn` holds the tokens of `sample`. Without draft logits a block is one warp.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    verify(Logits logits, const __grid_constant__ Parameters parameters, Patches edits,
           const Kept* all_kept, const int* drawn, Drafts drafts, Logprobs logprobs, Verified out) {
  int request = cluster_index(), k = logits.places - 1;
  auto at = [&](int place) { return Output{request * (k + 1) + place, request, place}; };
  auto draft_at = [&](int place) { return drafts.tokens.integer_at(request, place); };
  if (drafts.logits.address) open_workspace();
  wait_for_previous_kernel();
  // The judge would otherwise wait for each of these in turn.
  if (threadIdx.x <= k) {
    int place = threadIdx.x, index = at(place).index;
    prefetch(i64(&all_kept[index].total)), prefetch(i64(drawn + index));
    if (place < k) prefetch(drafts.tokens.address_of(request, place));
    if (place < k && drafts.kept) prefetch(i64(&drafts.kept[request * k + place].total));
  }
  Settings f = Settings::read(parameters, at(0), logits.vocab);
  Scale scale = Scale::at(f.temperature);
  bool weighs = drafts.logits.address && !f.greedy;
  auto fails = [&](int place, int n) {
    return !all_kept[at(place).index].total |
           (weighs && place < n && !drafts.kept[request * k + place].total);
  };
  // The first warp leaves these for the others, since they take hundreds of instructions to find.
  auto* judged = (Distributions*)workspace().candidates;
  auto uniform = [&](int place, u32 round) {
    Settings there = f;
    there.position += place;
    return there.uniform(parameters, request, round);
  };

  // The request has `n` drafts, and ends at place `last`. That is -1 if it fails.
  int n = 0, last = -1;
  if (warp_id() == 0) {
    i64 length = logits.draft_len.integer_at(request);
    bool sound = u64(length) <= u64(k);
    n = first_place(sound ? length : 0, [&](int place) { return draft_at(place) < 0; });
    sound &= first_place(n, [&](int place) { return draft_at(place) >= logits.vocab; }) == n;
    last = first_place(sound ? n : 0, [&](int place) {
      int token = draft_at(place);
      if (fails(place, n)) return true;
      if (!weighs) return drawn[at(place).index] != token;
      Distributions d(Row::open(logits, edits, at(place)), drafts, at(place), scale,
                      all_kept[at(place).index], drafts.kept[request * k + place]);
      judged[place % WARP] = d;
      double p = d.p(d.kept(d.row.logit(token), token)), q = d.q(d.draft.real_at(token));
      return !(double(uniform(place, ACCEPTANCE_ROUND)) * 0x1p-64 * q < p);
    });
    if (!sound || fails(last, n)) last = -1;
  }
  int rejected = -1, residual_token = -1;
  if (weighs) {
    if (threadIdx.x == 0) workspace().chosen = last < n ? last : -1;
    __syncthreads();
    rejected = workspace().chosen;
  }
  if (rejected >= 0) {
    if (threadIdx.x == THREADS - 1) workspace().uniform = uniform(rejected, parameters.round);
    residual_token = draw_from_residual(judged[rejected % WARP]);
  } else {
    cluster_reclaim();
  }
  if (warp_id() || block_in_cluster()) return;

  if (lane_id() == 0) out.count[request] = last + 1, out.ok[request] = last >= 0;
  float sum = logprobs.earlier.real_at(request);
#pragma unroll 1
  for (int first = 0; first <= k; first += WARP) {
    int place = first + lane_id(), index = at(place).index;
    int token = place < last ? draft_at(place) : -1;
    if (place == last) token = residual_token >= 0 ? residual_token : drawn[index];
    if (place <= k) out.tokens[index] = token;
    if (!logprobs.drawn) continue;
    float value = masked();
    if (token >= 0)
      value = logprob_of(Row::open(logits, edits, at(place)), token, all_kept[index], logprobs.raw,
                         f.temperature);
    if (place <= k) logprobs.drawn[index] = value;
#pragma unroll 1
    for (int lane = 0; lane < WARP && first + lane <= last; lane++)
      sum = flush(sum) + warp_broadcast(value, lane);
  }
  if (logprobs.cumulative && lane_id() == 0)
    logprobs.cumulative[request] = last < 0 ? masked() : sum;
#pragma unroll 1
  for (int i = lane_id(); i < (k - last) * logprobs.top; i += WARP)
    logprobs.write_top(at(last + 1).index, i, -1, masked());
}
