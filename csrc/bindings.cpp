// The Python face of the kernels: checks every array, then runs the call or appends it to a tape.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <optional>

#include "kernels.h"
#include "matmul/low_rank.h"
#include "runtime/processor.h"

namespace nb = nanobind;

namespace MIRADA_ISA {
namespace {

template <class T, int Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::device::cpu>;
template <class T, int Dims>
using Dense = nb::ndarray<T, nb::ndim<Dims>, nb::device::cpu, nb::c_contig>;
using AnyDense = nb::ndarray<nb::device::cpu, nb::c_contig>;
using Ints = Dense<const int32_t, 1>;
using Floats = Dense<const float, 1>;

constexpr nb::dlpack::dtype kHalf{uint8_t(nb::dlpack::dtype_code::Float), 16, 1};

template <class A>
int64_t size(const A& array, int axis) {
  return array.shape(axis);
}

template <class A>
bool has_shape(const A& array, std::initializer_list<int64_t> shape) {
  return array.ndim() == shape.size() && std::equal(shape.begin(), shape.end(), array.shape_ptr());
}

template <class A>
bool steps_by(const A& array, int axis, int64_t stride) {
  return array.size() == 0 || array.shape(axis) == 1 || array.stride(axis) == stride;
}

template <class T>
Rows<T> rows_of(const Array<T, 2>& array) {
  require(steps_by(array, 1, 1), "a row must be contiguous");
  return {array.data(), size(array, 0), size(array, 1), array.stride(0)};
}

Heads heads_of(const Array<float, 3>& array) {
  require(size(array, 1) > 0 && size(array, 2) > 0, "heads must not be empty");
  require(steps_by(array, 2, 1) && steps_by(array, 1, size(array, 2)), "the heads of a row must be contiguous");
  return {array.data(), size(array, 0), size(array, 1), size(array, 2), array.stride(0)};
}

Range range_of(double low, double high) { return {float(low), float(high)}; }

bool alike(const Heads& a, const Heads& b) { return a.rows == b.rows && a.heads == b.heads && a.dim == b.dim; }

Cache cache_of(const AnyDense& array, int64_t dim) {
  require(dim <= kMostDim, "a head has at most 1024 channels");
  const bool integer = array.dtype() == nb::dtype<int32_t>();
  require(integer || array.dtype() == nb::dtype<float>(), "a cache is int32 or float32");
  require(array.ndim() == 4 && size(array, 0) > 0 &&
              has_shape(array, {size(array, 0), size(array, 1), Cache::lines(dim, integer), kPage}),
          "a cache is [heads, pages, cache_lines(head size), 16]");
  return {array.data(), size(array, 1), size(array, 0), dim, integer};
}

// A matrix with the arrays that it points into.
struct OwnedMatrix {
  Dense<int32_t, 4> words;
  Dense<float, 3> scales, bias;
  std::optional<Ints> order;
  std::optional<Floats> gains;
  Matrix view;

  OwnedMatrix(Dense<int32_t, 4> words, Dense<float, 3> scales, Dense<float, 3> bias, std::optional<Ints> order,
              std::optional<Floats> gains, Packing packing, int64_t outputs)
      : words(words),
        scales(scales),
        bias(bias),
        order(order),
        gains(gains),
        view{packing, words.data(), scales.data(), bias.data(), size(words, 1), outputs} {
    require(outputs > 0 && outputs <= INT32_MAX && (view.parts == 1 || view.parts == 2),
            "Matrix: sizes must be positive, in one or two parts");
    require(has_shape(words, {view.panels(), view.parts, view.lines, kPanel}),
            "Matrix: words are [panels, parts, lines, panel]");
    require(
        has_shape(scales, {view.panels(), view.parts, kPanel}) && has_shape(bias, {view.panels(), view.parts, kPanel}),
        "Matrix: scales and bias are [panels, parts, panel]");
    view.columns = {order ? order->data() : nullptr, gains ? gains->data() : nullptr};
    auto is_input = [&](int32_t index) { return index >= 0 && index < view.inputs; };
    require(!order ||
                (size(*order, 0) == view.inputs && std::all_of(order->data(), order->data() + view.inputs, is_input)),
            "Matrix: the order names an input for each column");
    require(!gains || (size(*gains, 0) == view.inputs && view.rotated), "Matrix: rotated columns may each have a gain");
  }

  bool has_room(int64_t count, int64_t width, int64_t part, int64_t first) const {
    return width == view.inputs && part >= 0 && part < view.parts && first >= 0 && first <= view.outputs - count;
  }
};

bool alike(const Matrix& a, const Matrix& b) {
  return a.inputs == b.inputs && a.outputs == b.outputs && a.format == b.format && a.rotated == b.rotated &&
         a.lines == b.lines;
}

struct OwnedExperts {
  std::vector<OwnedMatrix> owners;
  std::vector<Matrix> up, down;

  OwnedExperts(const std::vector<OwnedMatrix>& ups, const std::vector<OwnedMatrix>& downs) : owners(ups) {
    require(!ups.empty() && ups.size() == downs.size(), "Experts: each expert needs both matrices");
    for (size_t i = 0; i < ups.size(); ++i) {
      owners.push_back(downs[i]);
      const Matrix &a = up.emplace_back(ups[i].view), &b = down.emplace_back(downs[i].view);
      require(alike(a, up[0]) && alike(b, down[0]) && b.inputs == a.outputs && b.outputs == a.inputs,
              "Experts: all must have the same sizes and arithmetic");
    }
  }
};

// Calls with their arguments bound. It holds addresses only: its owner keeps the arrays alive.
struct Tape {
  std::vector<std::function<void(Pool&)>> calls;
};

class Kernels {
 public:
  explicit Kernels(int threads) : pool_((require(threads > 0, "threads must be positive"), threads)) {}

  void set_skipping(bool skipping) { pool_.skipping = skipping; }
  void start_recording() { tape_.emplace(); }
  Tape stop_recording() { return std::exchange(tape_, std::nullopt).value(); }
  void replay(const Tape& tape) {
    execute([&](Pool& pool) {
      for (const auto& call : tape.calls) call(pool);
    });
  }

  // NumPy has no bfloat16, so int16 stands for its bits.
  void pack(nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu, nb::c_contig> source, const OwnedMatrix& matrix,
            int64_t part, int64_t first) {
    const int64_t count = size(source, 0), width = size(source, 1);
    require(matrix.has_room(count, width, part, first), "pack: the source does not fit the matrix");
    auto from = [&](auto element) {
      using T = const decltype(element);
      execute([&](Pool& pool) {
        MIRADA_ISA::pack(pool, Rows<T>{static_cast<T*>(source.data()), count, width, width}, matrix.view, part, first);
      });
    };
    if (source.dtype() == kHalf) return from(Half{});
    if (source.dtype() == nb::dtype<int16_t>()) return from(BFloat{});
    require(source.dtype() == nb::dtype<float>(), "pack: the source is float32, float16 or bfloat16");
    from(float{});
  }

  void pack_codes(Array<const uint8_t, 2> codes, Array<const float, 2> scales,
                  std::optional<Array<const float, 2>> offsets, std::optional<Array<const float, 2>> units,
                  int64_t group, const OwnedMatrix& matrix, int64_t part, int64_t first) {
    const int64_t count = size(codes, 0), width = size(codes, 1);
    const Grouping own = matrix.view.grouping;
    require(matrix.has_room(count, width, part, first) && own.size && !matrix.view.rotated &&
                own.offsets == bool(offsets) && own.units == bool(units),
            "pack_codes: the source does not fit the matrix");
    require(group >= width || (group > 0 && group % own.size == 0), "pack_codes: a group holds whole packed groups");
    const int64_t groups = ceil_div(width, group);
    require(has_shape(scales, {count, groups}) && (!offsets || has_shape(*offsets, {count, groups})),
            "pack_codes: scales and offsets are [outputs, groups]");
    require(!units || has_shape(*units, {count, ceil_div(width, kCodeSpan) * (1 + own.offsets)}),
            "pack_codes: each span has a unit for its scales, and one for any offsets");
    const Rows<const float> none{};
    const Codes source{rows_of(codes), rows_of(scales), offsets ? rows_of(*offsets) : none,
                       units ? rows_of(*units) : none, group};
    execute([&](Pool& pool) { MIRADA_ISA::pack(pool, source, matrix.view, part, first); });
  }

  void embed(const OwnedMatrix& table, Ints ids, Array<float, 2> out) {
    require(has_shape(out, {size(ids, 0), table.view.inputs}), "embed: out is [ids, width]");
    submit(MIRADA_ISA::embed, table.view, ids.data(), rows_of(out));
  }

  void linear(Array<const float, 2> x, const OwnedMatrix& matrix, Activation activation, bool accumulate,
              Array<float, 2> out) {
    product(x, {}, matrix, {activation, accumulate ? Combine::add : Combine::overwrite}, out);
  }

  void clamped_linear(Array<const float, 2> x, const OwnedMatrix& matrix, double input_low, double input_high,
                      double output_low, double output_high, Activation activation, bool multiplying,
                      Array<float, 2> out) {
    require(matrix.view.parts == 1, "clamped_linear: the matrix must not be gated");
    product(x, range_of(input_low, input_high), matrix,
            {activation, multiplying ? Combine::multiply : Combine::overwrite, range_of(output_low, output_high)}, out);
  }

  void add_low_rank(Array<const float, 2> x, const std::optional<OwnedMatrix>& matrix, Array<const int32_t, 2> words,
                    Array<const int32_t, 2> headers, Ints bounds, bool integer, Ints slots, Array<float, 2> y) {
    const int64_t rows = size(x, 0), parts = size(bounds, 0) - 1;
    require(parts > 0 && has_shape(headers, {size(words, 0), 2}) && size(y, 0) == rows &&
                (size(slots, 0) == rows || size(slots, 0) == 1),
            "add_low_rank: each update needs a header, and each row of x a row of y and a slot");
    require(!matrix || (matrix->view.inputs == size(x, 1) && matrix->view.outputs == size(y, 1)),
            "add_low_rank: x is [rows, inputs] and y is [rows, outputs]");
    submit(MIRADA_ISA::add_low_rank, rows_of(x), matrix ? std::optional(matrix->view) : std::nullopt,
           LowRanks{rows_of(words), rows_of(headers), bounds.data(), parts, integer},
           Rows<const int32_t>{slots.data(), rows, 1, size(slots, 0) > 1}, rows_of(y));
  }

  void route(Array<const float, 2> logits, bool renormalise, bool sigmoid, std::optional<Floats> bias, double gain,
             std::optional<Array<const float, 2>> wanted, Array<int32_t, 2> chosen, Array<float, 2> weights) {
    const int64_t rows = size(logits, 0), count = size(chosen, 1);
    require(count > 0 && count <= size(logits, 1) && size(chosen, 0) == rows && has_shape(weights, {rows, count}),
            "route: chosen and weights are [rows, 1 to the number of experts]");
    require((!bias || size(*bias, 0) == size(logits, 1)) && (!wanted || has_shape(*wanted, {rows, 1})),
            "route: bias is [experts] and wanted is [rows, 1]");
    submit(MIRADA_ISA::route, rows_of(logits), Router{renormalise, sigmoid, bias ? bias->data() : nullptr, float(gain)},
           wanted ? rows_of(*wanted) : Rows<const float>{}, rows_of(chosen), rows_of(weights));
  }

  void experts(Array<const float, 2> x, const OwnedExperts& all, Activation activation, Array<const int32_t, 2> chosen,
               Array<const float, 2> weights, Array<float, 2> out) {
    const int64_t rows = size(x, 0), width = all.up[0].inputs;
    require(size(x, 1) == width && has_shape(out, {rows, width}) && size(chosen, 0) == rows &&
                has_shape(weights, {rows, size(chosen, 1)}),
            "experts: x and out are [rows, width], and chosen and weights are [rows, experts per row]");
    submit(MIRADA_ISA::experts, rows_of(x), Experts{all.up.data(), all.down.data(), int64_t(all.up.size())}, activation,
           rows_of(chosen), rows_of(weights), rows_of(out));
  }

  void norm(Array<float, 3> x, Floats weight, std::optional<Floats> bias, double eps, Array<float, 3> out) {
    require(
        alike(heads_of(x), heads_of(out)) && size(weight, 0) == size(x, 2) && (!bias || size(*bias, 0) == size(x, 2)),
        "norm: x, weight, bias and out must agree in size");
    submit(MIRADA_ISA::norm, heads_of(x), weight.data(), bias ? bias->data() : nullptr, eps, heads_of(out));
  }

  void add(Array<const float, 2> x, Array<float, 2> to) { put(x, Activation::none, Combine::add, to); }
  void copy(Array<const float, 2> x, Array<float, 2> to) { put(x, Activation::none, Combine::overwrite, to); }
  void activate(Array<float, 2> x, Activation activation) {
    put(Array<const float, 2>(x), activation, Combine::overwrite, x);
  }

  void multiply(Array<float, 2> x, Array<const float, 2> by, Activation activation) {
    Rows<const float> factors = rows_of(by);
    require((factors.count == size(x, 0) || factors.count == 1) && (factors.width == size(x, 1) || factors.width == 1),
            "multiply: the factors have the shape of x, or one row, or one column");
    if (factors.count == 1) factors.stride = 0;
    submit(MIRADA_ISA::put, factors, activation, Combine::multiply, rows_of(x));
  }

  void scale_and_clamp(Array<float, 2> x, double factor, double low, double high) {
    submit(MIRADA_ISA::scale_and_clamp, rows_of(x), factor, range_of(low, high));
  }

  void rotary_table(Array<const float, 2> positions, Floats frequencies, Ints axes, Array<float, 2> table) {
    require(axes.size() == frequencies.size() && has_shape(table, {size(positions, 1), 2 * size(axes, 0)}),
            "rotary_table: the table is [rows, 2 * frequencies], with an axis for each frequency");
    submit(MIRADA_ISA::rotary_table, rows_of(positions), frequencies.data(), axes.data(), rows_of(table));
  }

  void rotate(Array<float, 3> x, Array<const float, 2> table) {
    require(size(table, 0) == size(x, 0) && size(table, 1) <= size(x, 2) && size(table, 1) % 2 == 0,
            "rotate: the table needs a row for each row of x, no wider than a head");
    submit(MIRADA_ISA::rotate, heads_of(x), rows_of(table));
  }

  void store_kv(Array<float, 3> keys, Array<float, 3> values, Ints slots, AnyDense pages) {
    const Cache cache = cache_of(pages, size(keys, 2));
    require(alike(heads_of(keys), heads_of(values)) && size(slots, 0) == size(keys, 0) && cache.heads == size(keys, 1),
            "store_kv: keys, values, slots and cache must agree in size");
    submit(MIRADA_ISA::store_kv, heads_of(keys), heads_of(values), slots.data(), cache);
  }

  void paged_attention(Array<float, 3> queries, AnyDense pages, Ints starts, Ints lengths,
                       Array<const int32_t, 2> blocks, int64_t block_size, bool causal, double scale, int64_t window,
                       Array<float, 3> out, std::optional<Ints> ahead) {
    const Cache cache = cache_of(pages, size(queries, 2));
    require(alike(heads_of(queries), heads_of(out)) && size(queries, 1) % cache.heads == 0,
            "paged_attention: queries, cache and out must agree in size");
    require(size(starts, 0) == size(blocks, 0) + 1 && size(lengths, 0) == size(blocks, 0),
            "paged_attention: starts, lengths and blocks must describe the same sequences");
    require(block_size > 0 && block_size <= INT32_MAX && block_size % kPage == 0,
            "paged_attention: block_size must be a multiple of 16 that fits 32 bits");
    require(window >= 0, "paged_attention: window must not be negative");
    require(!ahead || (causal && size(*ahead, 0) == size(queries, 0)),
            "paged_attention: ahead must have a number for each row, and needs causal attention");
    Sequences sequences{starts.data(), lengths.data(), rows_of(blocks), block_size, causal};
    if (ahead) sequences.ahead = ahead->data();
    submit(MIRADA_ISA::paged_attention, heads_of(queries), cache, sequences, scale, window, heads_of(out));
  }

  void attention(Array<float, 3> queries, Array<float, 3> keys, Array<float, 3> values, Ints starts, double scale,
                 bool integer, Array<float, 3> out) {
    const Heads q = heads_of(queries), k = heads_of(keys);
    require(alike(q, heads_of(out)) && alike(k, heads_of(values)) && q.rows == k.rows && q.dim == k.dim &&
                q.heads % k.heads == 0 && q.dim <= kMostDim && starts.size() > 0,
            "attention: queries, keys, values and out must agree in size");
    submit(MIRADA_ISA::attention, q, k, heads_of(values), starts.data(), size(starts, 0) - 1, scale, integer,
           heads_of(out));
  }

  void gated_delta_net(Array<const float, 2> qkv, Array<const float, 2> gate, Array<const float, 2> beta,
                       Array<const float, 2> step, Dense<const float, 2> convolution, Floats decay_rates,
                       Floats step_bias, Floats gain, double eps, int64_t key_heads, int64_t key_dim,
                       Array<float, 2> slots, Ints starts, Array<const int32_t, 2> sources, Ints targets,
                       Array<float, 2> out) {
    const int64_t rows = size(qkv, 0), heads = size(decay_rates, 0), dim = size(gain, 0), taps = size(convolution, 0);
    require(key_heads > 0 && heads >= key_heads && heads % key_heads == 0 && key_dim > 0 && key_dim <= kMostDim &&
                dim > 0 && taps > 0,
            "gated_delta_net: sizes must be positive, with whole groups of value heads");
    const DeltaNet net{key_heads,          key_dim,          heads,       dim,       taps, convolution.data(),
                       decay_rates.data(), step_bias.data(), gain.data(), float(eps)};
    require(size(convolution, 1) == net.channels() && size(step_bias, 0) == heads && size(slots, 1) == net.state_size(),
            "gated_delta_net: the weights and the states must agree in size");
    require(size(qkv, 1) == net.channels() && has_shape(gate, {rows, heads * dim}) && has_shape(beta, {rows, heads}) &&
                has_shape(step, {rows, heads}) && has_shape(out, {rows, heads * dim}),
            "gated_delta_net: the inputs and out must agree with the weights in size");
    require(size(starts, 0) == size(sources, 0) + 1 && size(sources, 1) > 0 && size(targets, 0) == rows,
            "gated_delta_net: each sequence needs a start and a source, and each row a target");
    submit(MIRADA_ISA::gated_delta_net, net, DeltaInputs{rows_of(qkv), rows_of(gate), rows_of(beta), rows_of(step)},
           States{rows_of(slots), starts.data(), rows_of(sources), targets.data()}, rows_of(out));
  }

  void causal_convolution(Array<const float, 2> x, Array<const float, 2> taps, Array<float, 2> out) {
    require(size(taps, 0) > 0 && size(taps, 1) == size(x, 1) && has_shape(out, {size(x, 0), size(x, 1)}),
            "causal_convolution: x, taps and out must agree in size");
    submit(MIRADA_ISA::causal_convolution, rows_of(x), rows_of(taps), rows_of(out));
  }

  void local_attention(Array<float, 3> queries, Array<float, 3> keys, Array<float, 3> values, Array<float, 3> relative,
                       double cap, Array<float, 3> out) {
    const Heads q = heads_of(queries), r = heads_of(relative);
    require(alike(q, heads_of(keys)) && alike(q, heads_of(values)) && alike(q, heads_of(out)) && r.rows > 0 &&
                r.heads == q.heads && r.dim == q.dim,
            "local_attention: queries, keys, values, relative and out must agree in size");
    submit(MIRADA_ISA::local_attention, q, heads_of(keys), heads_of(values), r, cap, heads_of(out));
  }

  void sample(Array<const float, 2> logits, Array<const double, 2> settings, Dense<int64_t, 1> tokens) {
    require(size(logits, 1) > 0 && has_shape(settings, {size(logits, 0), 5}) && size(tokens, 0) == size(logits, 0),
            "sample: settings are [rows, 5] and tokens are [rows]");
    submit(MIRADA_ISA::sample, rows_of(logits), rows_of(settings), tokens.data());
  }

 private:
  void product(Array<const float, 2> x, Range range, const OwnedMatrix& matrix, Epilogue epilogue,
               Array<float, 2> out) {
    require(size(x, 1) == matrix.view.inputs && has_shape(out, {size(x, 0), matrix.view.outputs}),
            "linear: x is [rows, inputs] and out is [rows, outputs]");
    submit(MIRADA_ISA::linear, rows_of(x), range, matrix.view, epilogue, rows_of(out));
  }

  void put(Array<const float, 2> x, Activation activation, Combine combine, Array<float, 2> to) {
    require(has_shape(to, {size(x, 0), size(x, 1)}), "add, copy: both must have one shape");
    submit(MIRADA_ISA::put, rows_of(x), activation, combine, rows_of(to));
  }

  template <class Call>
  void execute(const Call& call) {
    nb::gil_scoped_release released;
    std::lock_guard lock(mutex_);
    call(pool_);
  }

  template <class Kernel, class... Arguments>
  void submit(Kernel kernel, Arguments... arguments) {
    auto call = [=](Pool& pool) { kernel(pool, arguments...); };
    if (tape_)
      tape_->calls.emplace_back(call);
    else
      execute(call);
  }

  Pool pool_;
  std::mutex mutex_;
  std::optional<Tape> tape_;
};

// No argument is converted: a kernel would write into the copy, and a tape would outlive it.
template <class Result, class... Arguments, size_t... Index>
void define(nb::class_<Kernels>& type, const char* name, Result (Kernels::*method)(Arguments...),
            std::index_sequence<Index...>) {
  type.def(name, method, (void(Index), nb::arg().noconvert())...);
}

template <class Result, class... Arguments>
void define(nb::class_<Kernels>& type, const char* name, Result (Kernels::*method)(Arguments...)) {
  define(type, name, method, std::index_sequence_for<Arguments...>{});
}

void define_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // an engine that is alive at exit is no leak
  module.def("instruction_sets", instruction_sets);
  module.def("cache_lines", Cache::lines);
  module.attr("page") = kPage;
  module.attr("panel") = kPanel;
  module.attr("has_byte_dot") = kHasByteDot;
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("sigmoid", Activation::sigmoid);
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("int16", Format::int16)
      .value("int12", Format::int12)
      .value("int8", Format::int8)
      .value("codes4", Format::codes4)
      .value("codes5", Format::codes5)
      .value("codes6", Format::codes6)
      .value("codes8", Format::codes8)
      .value("bytes", Format::bytes);
  nb::class_<Grouping>(module, "Grouping").def(nb::init<int32_t, bool, bool>());
  nb::class_<Packing>(module, "Packing")
      .def(nb::init<Format, bool, Grouping, int64_t>())
      .def_ro("lines", &Packing::lines);
  nb::class_<OwnedMatrix>(module, "Matrix")
      .def(nb::init<Dense<int32_t, 4>, Dense<float, 3>, Dense<float, 3>, std::optional<Ints>, std::optional<Floats>,
                    Packing, int64_t>(),
           nb::arg().noconvert(), nb::arg().noconvert(), nb::arg().noconvert(), nb::arg().noconvert().none(),
           nb::arg().noconvert().none(), nb::arg(), nb::arg())
      .def_prop_ro("outputs", [](const OwnedMatrix& matrix) { return matrix.view.outputs; })
      .def_prop_ro("inputs", [](const OwnedMatrix& matrix) { return matrix.view.inputs; });
  nb::class_<OwnedExperts>(module, "Experts")
      .def(nb::init<const std::vector<OwnedMatrix>&, const std::vector<OwnedMatrix>&>());
  nb::class_<Tape>(module, "Tape");
  nb::class_<Kernels> kernels(module, "Kernels");
  kernels.def(nb::init<int>())
      .def("set_skipping", &Kernels::set_skipping)
      .def("start_recording", &Kernels::start_recording)
      .def("stop_recording", &Kernels::stop_recording)
      .def("replay", &Kernels::replay);
  define(kernels, "pack", &Kernels::pack);
  define(kernels, "pack_codes", &Kernels::pack_codes);
  define(kernels, "embed", &Kernels::embed);
  define(kernels, "linear", &Kernels::linear);
  define(kernels, "clamped_linear", &Kernels::clamped_linear);
  define(kernels, "add_low_rank", &Kernels::add_low_rank);
  define(kernels, "route", &Kernels::route);
  define(kernels, "experts", &Kernels::experts);
  define(kernels, "norm", &Kernels::norm);
  define(kernels, "add", &Kernels::add);
  define(kernels, "copy", &Kernels::copy);
  define(kernels, "activate", &Kernels::activate);
  define(kernels, "multiply", &Kernels::multiply);
  define(kernels, "scale_and_clamp", &Kernels::scale_and_clamp);
  define(kernels, "rotary_table", &Kernels::rotary_table);
  define(kernels, "rotate", &Kernels::rotate);
  define(kernels, "store_kv", &Kernels::store_kv);
  define(kernels, "paged_attention", &Kernels::paged_attention);
  define(kernels, "attention", &Kernels::attention);
  define(kernels, "gated_delta_net", &Kernels::gated_delta_net);
  define(kernels, "causal_convolution", &Kernels::causal_convolution);
  define(kernels, "local_attention", &Kernels::local_attention);
  define(kernels, "sample", &Kernels::sample);
}

}  // namespace
}  // namespace MIRADA_ISA

#define MIRADA_MODULE(name) NB_MODULE(name, module)
MIRADA_MODULE(MIRADA_MODULE_NAME) { MIRADA_ISA::define_module(module); }
