// Steers the scan of a level from the best splits of the level above, so that the host need not see those first.
// `records.Opening` says where each node lies in the tables.

#include "records.cuh"

// Returns the route that applies `split`. `features` ascends, and has the split's feature.
__device__ __forceinline__ Route route_of(const Split& split, int left_child, const i64* __restrict__ features,
                                          const Route* __restrict__ feature_routes, int feature_count) {
  int low = 0, high = feature_count - 1;
  while (low < high) {
    int middle = (low + high) / 2;
    if (features[middle] < split.feature)
      low = middle + 1;
    else
      high = middle;
  }
  Route route = feature_routes[low];
  route.left_child = left_child, route.threshold = split.threshold;
  if ((route.flipped_bin <= split.threshold) == (split.missing_left != 0)) route.flipped_bin = -1;
  return route;
}

// A thread takes one parent.
extern "C" __global__ void open_level(NodeSearch* searches, const Split* __restrict__ splits, Bucket* buckets,
                                      int* node_buckets, Route* routes, const i64* __restrict__ features,
                                      const Route* __restrict__ feature_routes, int feature_count, int trees,
                                      int node_count, int depth, int first_mask) {
  int each = 1 << depth - 1, parents = trees * each;
  FOR_GRID(index, parents) {
    int line = index / each, number = each - 1 + index % each, left_child = 2 * number + 1;
    int parent = parents - trees + index, slot = parents + index;
    Split split = splits[parent];
    bool is_split = split.feature != NO_FEATURE && split.kind == BY_THRESHOLD;
    int smaller = 2 * split.left_rows > split.rows;

    buckets[slot] = buckets[line];
    buckets[slot].slot = slot;
    node_buckets[line * node_count + number] = -1;
    if (is_split) {
      node_buckets[line * node_count + left_child + smaller] = index;
      routes[line * node_count + number] = route_of(split, left_child, features, feature_routes, feature_count);
    }
    for (int side = 0; side < 2; side++) {
      NodeSearch child = searches[parent];
      child.parent_mask = child.mask, child.mask = first_mask + 2 * index + side;
      child.is_root = 0, child.bucket = index, child.sibling_slot = -1;
      if (is_split) {
        child.gradient = side ? split.gradient - split.left_gradient : split.left_gradient;
        child.hessian = side ? split.hessian - split.left_hessian : split.left_hessian;
        if (side == smaller)
          child.slot = slot;
        else
          child.sibling_slot = slot, child.parent_rows = split.rows;
      }
      searches[2 * parents - trees + 2 * index + side] = child;
    }
  }
}
