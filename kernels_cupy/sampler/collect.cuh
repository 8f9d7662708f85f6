// Bringing what a cluster's blocks found to its first block. The others send it with the copy
// engine, which needs no fence, and is much quicker than a barrier and then remote loads.
#pragma once
#include "workspace.cuh"

// An array in shared memory, of which each block has filled a stretch. Items are whole 16 bytes.
struct Part {
  void* items;
  int item_bytes;  // 0: it is not wanted
};

#if __CUDA_ARCH__ >= 900
DEVICE u32 in_shared(const void* at) { return __cvta_generic_to_shared(at); }
DEVICE void open_inbox() {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                   in_shared(&workspace().inbox))
               : "memory");
}
DEVICE void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void send_to_first_block(void* at, int bytes) {
  asm volatile(
      "{ .reg .u32 to, inbox; mapa.shared::cluster.u32 to, %0, 0;"
      "  mapa.shared::cluster.u32 inbox, %2, 0;"
      "  cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      "  [to], [%0], %1, [inbox]; }" ::"r"(in_shared(at)),
      "r"(bytes), "r"(in_shared(&workspace().inbox))
      : "memory");
}
DEVICE void receive(int bytes) {
  u32 inbox = in_shared(&workspace().inbox), arrived = 0;
  if (block_in_cluster()) return;
  if (threadIdx.x == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(inbox), "r"(bytes)
                 : "memory");
  while (warp_ballot(!arrived))
    asm volatile(
        "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(arrived)
        : "r"(inbox)
        : "memory");
}
#else
DEVICE void open_inbox() {}
DEVICE void show_to_copy_engine() {}
DEVICE void send_to_first_block(void* at, int bytes) {
  for (int i = 0; i < bytes / 16; i++) in_block((uint4*)at, 0)[i] = ((uint4*)at)[i];
}
DEVICE void receive(int) { cluster_publish(); }
#endif

// A kernel that may collect starts with this, and then a barrier. If it does not collect after
// all, it must `cluster_reclaim`.
DEVICE void open_workspace() {
  clear_levels(), clear_census();
  Workspace& w = workspace();
  if (threadIdx.x == 0)
    w.called = w.has_top = w.row_best_key = w.raw_row_best_key = w.raw_total = 0;
  // Also without a cluster. If this asked what the next line asks, ptxas would merge the two
  // branches and let the first thread arrive apart from its warp.
  if (threadIdx.x == 0 && RESIDENT == 1) open_inbox();
  cluster_release();
}

// This block has the items from `start` to `end`, of `total`. It can be done once in a kernel. The
// first block must release the others afterwards.
DEVICE void collect(int start, int end, int total, Part a, Part b = {}, Part c = {}) {
  if (cluster_size() > 1) show_to_copy_engine();
  __syncthreads();
  if (cluster_size() == 1) return;
  cluster_reclaim();  // the inbox is open
  auto send = [&](const Part& part) {
    if (part.item_bytes)
      send_to_first_block((char*)part.items + start * part.item_bytes,
                          (end - start) * part.item_bytes);
  };
  if (threadIdx.x == 0 && block_in_cluster() && start < end) send(a), send(b), send(c);
  receive((total - end) * (a.item_bytes + b.item_bytes + c.item_bytes));
}
