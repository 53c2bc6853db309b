// The exact mode for few rows, where the codes index a codebook.
#pragma once

#include "layers/matmul/micro/rows.h"
#include "simd/lanes.h"

namespace fuser {
namespace {

template <int Group>
struct CodebookStream {
  using Record = FloatRecord<Group, false>;

  template <int Rows>
  struct Micro {
    // Independent sums per column, to cover the latency of an FMA when rows do not.
    static constexpr int kChains = Rows == 1 ? 4 : Rows == 2 || LevelTable::kInPairs ? 2 : 1;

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
          Floats sums[Rows];
          dot(table, tile, v, record, sums);
          const Floats scale = tile.scale(v);
          FUSER_UNROLL
          for (int r = 0; r < Rows; ++r) totals.add(r, v, sums[r], scale);
        }
      }
      totals.finish();
    }

    // Of one group's levels, in one vector of columns, with each row.
    template <class Table>
    static FUSER_INLINE void dot(const Table& table, const TileReader<4, Group>& tile, int vector,
                                 const Record* record, Floats (&results)[Rows]) {
      Floats sums[kChains][Rows] = {};
      FUSER_UNROLL
      for (int w = 0; w < tile.kWords; ++w) {
        if constexpr (Table::kInPairs) {
          // Even chains hold the first half of the columns, and odd ones the second.
          FUSER_UNROLL
          for (int i = 0; i < 4; ++i) {
            const Pair levels = table.pairs(tile.words_at(w, vector), i);
            FUSER_UNROLL
            for (int r = 0; r < Rows; ++r) {
              const Floats values = Table::repeated(record[r].values + 8 * w + 2 * i);
              accumulate(sums[2 * i % kChains][r], levels.first, values);
              accumulate(sums[(2 * i + 1) % kChains][r], levels.second, values);
            }
          }
        } else {
          table.expand(tile.words_at(w, vector), [&](int step, Floats levels) FUSER_LAMBDA {
            FUSER_UNROLL
            for (int r = 0; r < Rows; ++r)
              accumulate(sums[step / 2 % kChains][r], levels, splat(record[r].values[8 * w + step]));
          });
        }
      }
      FUSER_UNROLL
      for (int r = 0; r < Rows; ++r) {
        if constexpr (kChains == 4) sums[0][r] += sums[2][r], sums[1][r] += sums[3][r];
        if constexpr (kChains == 1) {
          results[r] = sums[0][r];
        } else {
          const Pair parts = Table::kInPairs ? unzip(sums[0][r], sums[1][r]) : Pair{sums[0][r], sums[1][r]};
          results[r] = parts.first + parts.second;
        }
      }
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
