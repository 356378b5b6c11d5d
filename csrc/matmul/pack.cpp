// Packing a matrix, and reading its rows back.
#include "matmul/formats.h"
#include "simd/quantise.h"

namespace MIRADA_ISA {
namespace {

constexpr int64_t kMostInputs = 1 << 17;  // rounding errors stay within a row's length up to here

// Each of these writes one output's words side by side, and returns its scale.

// The top 12 bits of three words take three pairs of inputs, and their low bits are chosen to give the fourth.
template <class T>
float pack_int12(const T* row, int64_t count, int64_t padded, int16_t* spare, uint32_t* out) {
  using Pair = uint16_t __attribute__((vector_size(4)));
  const float scale = quantise(row, count, padded, spare, largest_weight(Format::int12));
  for (int64_t i = 0; i < padded; i += 8, out += 3) {
    auto shifted = [&](int j) { return read<Pair>(spare + i + 2 * j) << 4; };
    Pair a = shifted(0), b = shifted(1), c = shifted(2) | (shifted(3) >> 4 & 15);
    b |= (shifted(3) ^ fourth(a, b, c)) >> 8 & 15;
    a |= (shifted(3) ^ fourth(a, b, c)) >> 12;
    write(out, a), write(out + 1, b), write(out + 2, c);
  }
  return scale;
}

float pack_int8(const float* row, int64_t count, int16_t* spare, int8_t* out) {
  const float scale = quantise(row, count, count, spare, largest_weight(Format::int8));
  for (int64_t i = 0; i < count; i += 4)
    out[i] = spare[i], out[i + 1] = spare[i + 2], out[i + 2] = spare[i + 1], out[i + 3] = spare[i + 3];
  return scale;
}

float pack_bytes(const float* row, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kByteGroup, out += 1 + kByteGroup / 4)
    out[0] = quantise(row + i, std::min(kByteGroup, count - i), kByteOffset, reinterpret_cast<uint8_t*>(out + 1));
  return 1;
}

// One thread's memory for a row: each part holds a word for each input, and then some.
struct Room {
  float *floats, *spare, *groups, *words;
  int64_t size;

  CodedRow coded_row(const float* units) const {
    return {reinterpret_cast<uint8_t*>(groups + size / 2), groups, groups + size / 8, units};
  }
  float* units() const { return groups + size / 4; }
};

int64_t index_of(const Matrix& matrix, int64_t part, int64_t output) { return output / kPanel * matrix.parts + part; }

// One output's weights, still rotated.
template <Format F>
void read_output(const Matrix& matrix, int64_t output, float* values) {
  const int64_t index = index_of(matrix, 0, output), column = output % kPanel;
  if constexpr (F == Format::bytes) {
    for (int64_t first = 0; first < matrix.padded; first += kByteGroup) {
      const int32_t* word = matrix.panel(index) + matrix.lines_before(first / 4) * kPanel + column;
      const float scale = read<float>(word);
      for (int64_t i = 0; i < std::min(kByteGroup, matrix.padded - first); ++i)
        values[first + i] = int8_t((word[(1 + i / 4) * kPanel] >> i % 4 * 8 & 255) - kByteOffset) * scale;
    }
  } else {
    const float scale = matrix.scales[index * kPanel + column];
    int64_t first = 0;
    auto take = [&](int64_t step, const auto& vector) {
      const int64_t k = first + step;
      const auto word = vector(column / kLanes)[column % kLanes];
      if constexpr (F == Format::float32) {
        values[k] = word;
      } else {
        values[2 * k] = int16_t(word) * scale;
        values[2 * k + 1] = (word >> 16) * scale;
      }
    };
    for (; first < matrix.depth; first += matrix.chunk)
      read_piece<F, kPanelVecs>(piece_of(matrix, index, first), take, [] {});
  }
}

// pack_row(row, room) writes the words of one of `count` outputs to room.words, and returns its scale.
template <class PackRow>
void pack_rows(Pool& pool, int64_t count, const Matrix& matrix, int64_t part, int64_t first, const PackRow& pack_row) {
  const int64_t size = round_up(matrix.padded, kRotated) + kPanel, own = (kPanel + 3) * size;
  float* buffers = pool.work.take<float>(pool.threads() * own);
  // A panel at a time, so that each of its lines is written once.
  const int64_t last = first + count, skipped = first / kPanel;
  pool.run(ceil_div(last, kPanel) - skipped, 2, [&](int64_t begin, int64_t end, int thread) {
    float *floats = buffers + thread * own, *words = floats + 3 * size;
    for (int64_t start = (skipped + begin) * kPanel; start < (skipped + end) * kPanel; start += kPanel) {
      const int64_t index = index_of(matrix, part, start), from = std::max(first, start) - start,
                    to = std::min(last - start, int64_t(kPanel));
      for (int64_t i = from; i < to; ++i) {
        const Room room{floats, floats + size, floats + 2 * size, words + i * size, size};
        matrix.scales[index * kPanel + i] = pack_row(start + i - first, room);
      }
      int32_t* line = matrix.panel(index);
      for (int64_t k = 0; k < matrix.lines; ++k, line += kPanel)
        for (int64_t i = from; i < to; ++i) line[i] = read<int32_t>(words + i * size + k);
    }
  });
}

}  // namespace

Packing::Packing(Format format, bool rotated, Grouping grouping, int64_t inputs)
    : format(format), rotated(rotated), grouping(grouping), inputs(inputs) {
  require(inputs > 0 && inputs <= kMostInputs, "Packing: there must be 1 to 2^17 inputs");
  const bool coded = code_bits(format);
  if (coded) {
    require(grouping.size >= (format == Format::codes4 ? 32 : 16) && kCodeSpan % grouping.size == 0,
            "Packing: a group is a power of two up to 256, from 32 for 4-bit codes and from 16 for others");
    require(format != Format::codes6 || !grouping.offsets, "Packing: 6-bit codes have no offsets");
  } else {
    require(grouping.size == 0, "Packing: only codes have groups");
    require(rotated == (format >= Format::int8), "Packing: int8 and bytes are rotated, and codes may be");
  }
  const int64_t per_step = format == Format::float32 ? 1 : format == Format::bytes ? 4 : 2;
  padded = round_up(inputs, rotated ? kRotated : coded ? kStrip : kOctet * per_step);
  depth = padded / per_step;
  chunk = coded ? kCodeSpan / per_step : kChunk;
  lines = lines_before(depth);
}

template <class T>
void pack(Pool& pool, Rows<const T> source, const Matrix& matrix, int64_t part, int64_t first) {
  const int64_t inputs = source.width, padded = matrix.padded;
  const Grouping grouping = matrix.grouping;
  require(!grouping.size || (matrix.rotated && grouping.units && !grouping.offsets && kRotated % grouping.size == 0 &&
                             grouping.size >= kStrip),
          "pack: codes are found for rotated groups of 32 or 64, with units and no offsets");
  pack_rows(pool, source.count, matrix, part, first, [&](int64_t row, const Room& room) {
    int16_t* halves = reinterpret_cast<int16_t*>(room.spare);
    uint32_t* words = reinterpret_cast<uint32_t*>(room.words);
    if (matrix.format == Format::int16) return quantise(source[row], inputs, padded, reinterpret_cast<int16_t*>(words));
    if (matrix.format == Format::int12) return pack_int12(source[row], inputs, padded, halves, words);
    float* floats = matrix.format == Format::float32 ? room.words : room.floats;
    for (int64_t i = 0; i < padded; i += kLanes) store(floats + i, load(source[row] + i, inputs - i));
    if (const float* gains = matrix.columns.gains)
      for (int64_t i = 0; i < inputs; i += kLanes)
        store(floats + i, load(floats + i) / load(gains + i, inputs - i), inputs - i);
    if (matrix.rotated) rotate_blocks(floats, padded, padded, floats);
    if (matrix.format == Format::float32) return 1.f;
    if (matrix.format == Format::int8) return pack_int8(floats, padded, halves, reinterpret_cast<int8_t*>(words));
    if (matrix.format == Format::bytes) return pack_bytes(floats, padded, room.words);
    const CodedRow coded = room.coded_row(room.units());
    fit_codes(floats, matrix, coded, room.units());
    return pack_codes(coded, matrix, room.spare, words);
  });
}

template void pack(Pool&, Rows<const float>, const Matrix&, int64_t, int64_t);
template void pack(Pool&, Rows<const Half>, const Matrix&, int64_t, int64_t);
template void pack(Pool&, Rows<const BFloat>, const Matrix&, int64_t, int64_t);

void pack(Pool& pool, const Codes& source, const Matrix& matrix, int64_t part, int64_t first) {
  const int64_t inputs = matrix.inputs, size = matrix.grouping.size, repeats = ceil_div(source.group, size);
  pack_rows(pool, source.codes.count, matrix, part, first, [&](int64_t row, const Room& room) {
    const CodedRow coded = room.coded_row(source.units[row]);
    std::copy_n(source.codes[row], inputs, coded.codes);
    // The padding meets only zeros, but must be no larger than the other weights.
    std::fill(coded.codes + inputs, coded.codes + matrix.padded, coded.codes[inputs - 1]);
    for (int64_t g = 0, groups = ceil_div(matrix.padded, size); g < groups; ++g) {
      const int64_t own = std::min(repeats == 1 ? g : g / repeats, source.scales.width - 1);
      coded.scales[g] = source.scales[row][own];
      if (matrix.grouping.offsets) coded.offsets[g] = source.offsets[row][own];
    }
    return pack_codes(coded, matrix, room.spare, reinterpret_cast<uint32_t*>(room.words));
  });
}

void embed(Pool& pool, const Matrix& table, const int32_t* ids, Rows<float> out) {
  for (int64_t row = 0; row < out.count; ++row)
    require(ids[row] >= 0 && ids[row] < table.outputs, "embed: id outside the table");
  const int64_t padded = table.padded;
  float* buffers = pool.work.take<float>(pool.threads() * padded);
  pool.run(out.count, row_grain(out.width), [&](int64_t begin, int64_t end, int thread) {
    float* values = buffers + thread * padded;
    for (int64_t row = begin; row < end; ++row) {
      with_format(table.format, [&](auto format) { read_output<format()>(table, ids[row], values); });
      if (table.rotated) rotate_blocks(values, padded, padded, values);
      const auto [order, gains] = table.columns;
      if (gains)
        for (int64_t i = 0; i < out.width; ++i) values[i] *= gains[i];
      if (order)
        for (int64_t i = 0; i < out.width; ++i) out[row][order[i]] = values[i];
      else
        std::copy_n(values, out.width, out[row]);
    }
  });
}

}  // namespace MIRADA_ISA
