// The exact mode for few rows, where the codes index a codebook.
#pragma once

#include "matmul/micro/rows.h"

namespace fuser {
namespace {

template <int Group>
struct CodebookStream {
  using Record = FloatRecord<Group, false>;

  template <int Rows>
  struct Micro {
    // Independent sums per column, to cover the latency of an FMA when rows do not.
    static constexpr int kChains = greater(1, 4 / Rows);

    static void multiply(const Span& span, const uint8_t* records, float* strip) {
      TileReader<4, Group> tile(span);
      Totals<Rows, kVectors, kVectors == 1> totals(strip);
      const LevelTable table(span.layout->codebook.levels);
      const auto* record = reinterpret_cast<const Record*>(records);
      for (int64_t left = span.groups; left > 0; --left, record += Rows, tile.next()) {
        tile.prefetch_ahead();
        // A vector at a time, as the table and its work take many of the registers.
        FUSER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Floats sums[kChains][Rows] = {};
          FUSER_UNROLL
          for (int w = 0; w < tile.kWords; ++w) {
            table.expand(tile.words_at(w, v), [&](int step, Floats levels) FUSER_LAMBDA {
              FUSER_UNROLL
              for (int r = 0; r < Rows; ++r)
                accumulate(sums[step / 2 % kChains][r], levels, splat(record[r].values[8 * w + step]));
            });
          }
          const Floats scale = tile.scale(v);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) {
            FUSER_UNROLL
            for (int chain = 1; chain < kChains; ++chain) sums[0][r] += sums[chain][r];
            totals.add(r, v, sums[0][r], scale);
          }
        }
      }
      totals.finish();
    }
  };

  static Kernel kernel() {
    Kernel kernel = kernel_reading<Record>();
    set_rows<Micro, kExactStreamRows>(kernel);
    return kernel;
  }
};

}  // namespace
}  // namespace fuser
