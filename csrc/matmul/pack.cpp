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

struct Levels {
  float step, floor;
  Vec codes(Vec x) const {
    return to_float(round_to_int(min(max((x - floor) * (step > 0 ? 1 / step : 0), Vec{}), splat(15))));
  }
};

// From the group's whole range, a few rounds of rounding and then fitting a line to the codes.
Levels fit_levels(const float* x, int64_t count) {
  const auto [least, most] = std::minmax_element(x, x + count);
  Levels levels{(*most - *least) / 15, *least};
  for (int round = 0; round < 3; ++round) {
    Vec codes{}, squares{}, values{}, products{};
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec value = load(x + i), code = levels.codes(value);
      codes += code, squares += code * code, values += value, products += code * value;
    }
    const float mean = sum_of(codes) / count, spread = sum_of(squares) - mean * sum_of(codes);
    if (!(spread > 0)) break;
    levels.step = (sum_of(products) - mean * sum_of(values)) / spread;
    levels.floor = sum_of(values) / count - levels.step * mean;
  }
  return levels;
}

// Steps and floors become integers. The floor is set from the code nearest to zero, so that the step's rounding
// error grows with a weight's size. `row` is overwritten.
float pack_int4(float* row, int64_t count, int64_t group, const float* steps, const float* floors, int64_t given,
                Levels* levels, uint32_t* out) {
  for (int64_t first = 0, g = 0; first < count; first += group, ++g) {
    levels[g] = !steps ? fit_levels(row + first, group) : g < given ? Levels{steps[g], floors[g]} : Levels{};
    uint32_t* words = out + g * (1 + group / 8) + 1;
    std::fill_n(words, group / 8, 0);
    for (int64_t i = 0; i < group; i += kLanes) {
      const Vec codes = levels[g].codes(load(row + first + i));
      store(row + first + i, codes * levels[g].step + levels[g].floor);
      for (int64_t j = i; j < i + kLanes; ++j) words[j / 8] |= uint32_t(codes[j - i]) << (j % 2 * 16 + j % 8 / 2 * 4);
    }
  }
  const Extent extent = extent_of(row, count);
  const float top = std::min(32750.f, (kLongestRow - 8 * std::sqrt(float(count))) / extent.length);
  auto whole = [&](double x) { return std::isfinite(x) ? std::llrint(std::fmod(x * top / extent.peak, 65536)) : 0; };
  for (int64_t g = 0; g < count / group; ++g) {
    const double centre = levels[g].codes(Vec{})[0];
    const int64_t step = whole(levels[g].step),
                  floor = whole(levels[g].floor + centre * levels[g].step) - centre * step;
    out[g * (1 + group / 8)] = uint16_t(step) | uint32_t(uint16_t(floor)) << 16;
  }
  return extent.scale_for(top);
}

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
    auto take = [&](int64_t k, const auto& vector) {
      const auto word = vector(column / kLanes)[column % kLanes];
      if constexpr (F == Format::float32) {
        values[k] = word;
      } else {
        values[2 * k] = int16_t(word) * scale;
        values[2 * k + 1] = (word >> 16) * scale;
      }
    };
    read_piece<F, kPanelVecs>(piece_of(matrix, index, 0, matrix.depth), take, [] {});
  }
}

}  // namespace

Packing::Packing(Format format, bool rotated, int64_t group, int64_t inputs)
    : format(format), rotated(rotated), group(group), inputs(inputs) {
  require(inputs > 0 && inputs <= kMostInputs, "Packing: there must be 1 to 2^17 inputs");
  require(format == Format::int4 ? group > 0 && group <= kMostInputs && group % 32 == 0 : group == 0,
          "Packing: int4, and no other format, has groups of a multiple of 32 inputs");
  require(format == Format::int4 ? !rotated || kRotated % group == 0 : rotated == (format >= Format::int8),
          "Packing: int8 and bytes are rotated, and int4 may be if its groups divide 64");
  const int64_t per_step = format == Format::float32 ? 1 : format == Format::bytes ? 4 : 2;
  padded = round_up(inputs, rotated ? kRotated : format == Format::int4 ? group : kOctet * per_step);
  depth = padded / per_step;
  lines = lines_before(depth);
}

template <class T>
void pack(Pool& pool, Rows<const T> source, const Grid* grid, const Matrix& matrix, int64_t part, int64_t first) {
  const int64_t inputs = source.width, padded = matrix.padded, lines = matrix.lines;
  const int64_t room = round_up(padded, kRotated) + kPanel, own = (kPanel + 2) * room;
  float* buffers = pool.work.take<float>(pool.threads() * own);
  auto pack_row = [&](int64_t row, float* floats, float* spare, float* words) {
    if (matrix.format == Format::int16) return quantise(source[row], inputs, padded, reinterpret_cast<int16_t*>(words));
    if (matrix.format == Format::int12)
      return pack_int12(source[row], inputs, padded, reinterpret_cast<int16_t*>(spare),
                        reinterpret_cast<uint32_t*>(words));
    if (matrix.format == Format::float32) floats = words;
    if (matrix.rotated)
      rotate_blocks(source[row], inputs, padded, floats);
    else
      for (int64_t i = 0; i < padded; i += kLanes) store(floats + i, load(source[row] + i, inputs - i));
    switch (matrix.format) {
      case Format::int8:
        return pack_int8(floats, padded, reinterpret_cast<int16_t*>(spare), reinterpret_cast<int8_t*>(words));
      case Format::bytes:
        return pack_bytes(floats, padded, words);
      case Format::int4:
        return pack_int4(floats, padded, matrix.group, grid ? grid->steps[row] : nullptr,
                         grid ? grid->floors[row] : nullptr, grid ? grid->steps.width : 0,
                         reinterpret_cast<Levels*>(spare), reinterpret_cast<uint32_t*>(words));
      default:
        return 1.f;
    }
  };
  // A panel at a time, so that each of its lines is written once.
  const int64_t last = first + source.count, skipped = first / kPanel;
  pool.run(ceil_div(last, kPanel) - skipped, 2, [&](int64_t begin, int64_t end, int thread) {
    float *floats = buffers + thread * own, *spare = floats + room, *words = spare + room;
    for (int64_t start = (skipped + begin) * kPanel; start < (skipped + end) * kPanel; start += kPanel) {
      const int64_t index = index_of(matrix, part, start), from = std::max(first, start) - start,
                    to = std::min(last - start, int64_t(kPanel));
      for (int64_t i = from; i < to; ++i)
        matrix.scales[index * kPanel + i] = pack_row(start + i - first, floats, spare, words + i * room);
      int32_t* line = matrix.panel(index);
      for (int64_t k = 0; k < lines; ++k, line += kPanel)
        for (int64_t i = from; i < to; ++i) line[i] = read<int32_t>(words + i * room + k);
    }
  });
}

template void pack(Pool&, Rows<const float>, const Grid*, const Matrix&, int64_t, int64_t);
template void pack(Pool&, Rows<const Half>, const Grid*, const Matrix&, int64_t, int64_t);
template void pack(Pool&, Rows<const BFloat>, const Grid*, const Matrix&, int64_t, int64_t);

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
      std::copy_n(values, out.width, out[row]);
    }
  });
}

}  // namespace MIRADA_ISA
