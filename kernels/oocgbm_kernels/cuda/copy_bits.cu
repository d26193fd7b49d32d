// Copies features, or whole words, of some rows from one page into another.

#include "records.cuh"

// A thread rewrites one word of one target row, with all the moves that end in it, so no two threads share a word.
extern "C" __global__ void copy_bits(const i64* __restrict__ source_strips, const int* __restrict__ source_rows,
                                     int rows, const Move* __restrict__ moves, const int* __restrict__ word_starts,
                                     int words, const i64* __restrict__ target_strips, int first_target_row) {
  for (int index = blockIdx.y; index < words; index += gridDim.y) {
    int first = word_starts[index], last = word_starts[index + 1];
    Move lead = moves[first];
    FOR_GRID(row, rows) {
      i64 source_row = source_rows ? source_rows[row] : row;
      u32* target = (u32*)(target_strips[lead.target_strip] + (i64)(first_target_row + row) * lead.target_width);
      u32 word = target[lead.target_bit >> 5];
      for (int i = first; i < last; i++) {
        Move move = moves[i];
        const u32* source = (const u32*)(source_strips[move.source_strip] + source_row * move.source_width);
        u32 mask = 0xffffffffu >> (32 - move.bits);
        u32 value = source[move.source_bit >> 5] >> (move.source_bit & 31) & mask;
        word = word & ~(mask << (move.target_bit & 31)) | value << (move.target_bit & 31);
      }
      target[lead.target_bit >> 5] = word;
    }
  }
}
